#include "backend/hip/backend.hpp"

#include <array>
#include <cmath>

#include "backend/hip/compilers.hpp"
#include "backend/hip/gpu.hpp"
#include "backend/hip/graph.hpp"
#include "backend/hip/source.hpp"

namespace matmux::hip {
namespace {

int choose_gpu(std::optional<int> ordinal) {
  int count = 0;
  const int status = runtime().hipGetDeviceCount(&count);
  if (!succeeded(status) && status == kErrorNoDevice) throw AbsentDevice("the HIP runtime sees none");
  check(status, "count the GPUs");
  int chosen = ordinal.value_or(0);
  if (chosen >= count)
    throw AbsentDevice(fmt::format("there is no hip:{}, as the runtime sees {}", chosen, count));
  if (!ordinal) check(runtime().hipGetDevice(&chosen), "find the current GPU");
  return chosen;
}

/// HIP gives the first two digits of a chip's name as its compute capability.
Device probe(int ordinal) {
  const auto attribute = [&](int which) {
    int value = 0;
    check(runtime().hipDeviceGetAttribute(&value, which, ordinal), "query the GPU");
    return value;
  };
  std::array<char, 256> name{};
  check(runtime().hipDeviceGetName(name.data(), name.size(), ordinal), "query the GPU");
  const int series = 10 * attribute(kAttributeMajor) + attribute(kAttributeMinor);
  if (series != 94 && series != 95) {
    throw AbsentDevice(
        fmt::format("it must be gfx942 (MI300) or gfx950 (MI350), but {} is gfx{}x", name.data(), series));
  }
  const double transfers_per_ns = 4e-6 * attribute(kAttributeMemoryKilohertz);  // HBM3 makes four a cycle
  Device device{.platform = Platform::hip,
                .name = name.data(),
                .architecture = series == 94 ? 942 : 950,
                .units = attribute(kAttributeComputeUnits),
                .memory_gb_per_s = std::round(transfers_per_ns * attribute(kAttributeMemoryBusBits) / 8)};
  // Tuning rows go by the name. Where ROCm's table of chips lacks this one, that is empty or as generic as
  // "AMD Radeon Graphics".
  if (!device.name.contains("MI3"))
    device.name = fmt::format("AMD gfx{} with {} CUs and {} GB/s", device.architecture, device.units,
                              device.memory_gb_per_s);
  return device;
}

class HipBackend final : public Backend {
 public:
  HipBackend(int ordinal, jit::Cache cache)
      : device_(probe(ordinal)),
        compiler_(compiler_for(device_.architecture)),
        cache_(std::move(cache)),
        gpu_(Gpu::get(ordinal)) {
    const CurrentDevice current(ordinal);
    const RelaxedCapture relaxed;
    const Handle stream = make_stream();
    const HipQueue queue(gpu_, stream.get());
    require_known_answers(
        *this,
        {stream.get(), std::bind_front(&HipQueue::borrow, &queue), std::bind_front(&HipQueue::copy, &queue)},
        kKnownAnswers);
  }

  [[nodiscard]] const Device& device() const override { return device_; }
  [[nodiscard]] std::string compiler() const override { return compiler_.identity(); }

  Launcher prepare(const Problem& problem, const Plan& plan, const detail::FusedKernels* /*fused*/) override {
    if (problem.hooks.are_compiled)
      fail(ErrorKind::argument, "matmul: on {}, hooks must be source text, but they are lambdas",
           device_.name);
    return [&gpu = gpu_, prepared = Prepared(problem, plan, kernel_sources(problem, plan, device_), load_)](
               const Call& call) { HipQueue(gpu, call.options.stream).launch(prepared, call); };
  }

  void quantize(const QuantizeCall& call) override {
    HipQueue(gpu_, call.options.stream).launch(quantizers_.get(call.form), call, device_.units);
  }

  Buffer borrow(std::size_t bytes, Stream stream) override {
    const Buffer memory = HipQueue(gpu_, stream).borrow(bytes);
    // It is given back on a stream, which may be the default one of whichever GPU is current.
    return {memory.get(), [this, held = memory](void*) mutable {
              const CurrentDevice current(gpu_.ordinal());
              held.reset();
            }};
  }

  Buffer allocate(std::size_t bytes) override {
    const CurrentDevice current(gpu_.ordinal());
    void* memory = nullptr;
    check(runtime().hipMalloc(&memory, std::max<std::size_t>(bytes, 1)),
          fmt::format("allocate {} bytes", bytes));
    return {memory, runtime().hipFree};
  }

  void copy(void* to, const void* from, std::size_t bytes) override {
    HipQueue(gpu_, nullptr).copy(to, from, bytes);
  }

  void synchronize() override {
    const CurrentDevice current(gpu_.ordinal());
    check(runtime().hipDeviceSynchronize(), "finish its work");
  }

  Replay record(std::function<void(Stream)> enqueue) override {
    return record_graph(gpu_.ordinal(), enqueue);
  }

 private:
  [[nodiscard]] std::string code_object(const jit::Source& source) const {
    const std::optional<jit::Compiled> precompiled = cache_.find(source, kClangIdentity);
    return precompiled ? precompiled->binary : cache_.get(source, compiler_).binary;
  }

  Device device_;
  const jit::Compiler& compiler_;
  jit::Cache cache_;
  Gpu& gpu_;
  LoadKernel load_ = [this](const jit::Source& source) {
    return gpu_.kernel(source, [&] { return code_object(source); });
  };
  Quantizers quantizers_{dialect(device_), load_};
};

}  // namespace

std::shared_ptr<Backend> open(std::optional<int> ordinal, const jit::Cache& cache) {
  return std::make_shared<HipBackend>(choose_gpu(ordinal), cache);
}

}  // namespace matmux::hip
