#include "backend/cuda/backend.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "backend/cuda/graph.hpp"
#include "backend/cuda/launch.hpp"
#include "backend/cuda/nvrtc.hpp"
#include "backend/cuda/source.hpp"
#include "plan/sm100.hpp"

namespace matmux::cuda {
namespace {

constexpr int kOldestArchitecture = 80;

CUdevice choose_gpu(std::optional<int> ordinal) {
  const CUresult started = driver().cuInit(0);
  if (started == CUDA_ERROR_NO_DEVICE || started == CUDA_ERROR_STUB_LIBRARY)
    throw AbsentDevice("the NVIDIA driver sees none");
  check(started, "start");
  CUdevice gpu = 0;
  CUcontext current = nullptr;
  driver().cuCtxGetCurrent(&current);
  if (!ordinal && current != nullptr && driver().cuCtxGetDevice(&gpu) == CUDA_SUCCESS) return gpu;
  int count = 0;
  check(driver().cuDeviceGetCount(&count), "count the GPUs");
  if (ordinal.value_or(0) >= count) {
    throw AbsentDevice(fmt::format("there is no cuda:{}, as the driver sees {}", ordinal.value_or(0), count));
  }
  check(driver().cuDeviceGet(&gpu, ordinal.value_or(0)), "find the GPU");
  return gpu;
}

Device probe(CUdevice gpu) {
  const auto attribute = [&](CUdevice_attribute which) { return attribute_of(gpu, which); };
  std::array<char, 256> name{};
  check(driver().cuDeviceGetName(name.data(), name.size(), gpu), "query the GPU");
  const double transfers_per_ns = 2e-6 * attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE);
  Device device{.platform = Platform::cuda,
                .name = name.data(),
                .architecture = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                                attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
                .units = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
                .memory_gb_per_s = std::round(transfers_per_ns *
                                              attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8)};
  if (device.architecture < kOldestArchitecture) {
    throw AbsentDevice(
        fmt::format("it must be sm_80 or later, but {} is sm_{}", device.name, device.architecture));
  }
  return device;
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(CUdevice handle, jit::Cache cache)
      : device_(probe(handle)),
        compiler_(nvrtc(device_.architecture)),
        cache_(std::move(cache)),
        gpu_(Gpu::get(handle)) {
    if (sm100::runs_on(device_)) ask(kBlackwellKnownAnswers);
  }

  [[nodiscard]] const Device& device() const override { return device_; }
  [[nodiscard]] std::string compiler() const override { return compiler_.identity(); }
  [[nodiscard]] Gpu& gpu() const { return gpu_; }
  [[nodiscard]] Kernel load(const jit::Source& source) const { return load_(source); }

  Launcher prepare(const Problem& problem, const Plan& plan, const detail::FusedKernels* fused) override {
    const CurrentContext current(gpu_.context());
    Prepared prepared(problem, plan, kernel_sources(problem, plan, device_), load_);
    if (prepared.product == nullptr) prepared.product = fused_product(*fused, plan);
    if (plan.config.planes > 0 && prepared.reducer == nullptr)
      prepared.reducer = fused_reducer(*fused, problem);
    return [&gpu = gpu_, prepared = std::move(prepared)](const Call& call) {
      CudaQueue(gpu, call.options.stream, call.options.pdl).launch(prepared, call);
    };
  }

  bool can_run(const detail::FusedKernels& fused, const detail::FusedKernel& kernel) override {
    const CurrentContext current(gpu_.context());
    const RelaxedCapture relaxed;
    auto* function = static_cast<CUfunction>(fused.resolve(kernel.symbol));
    int threads = 0;
    return function != nullptr &&
           driver().cuFuncGetAttribute(&threads, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function) ==
               CUDA_SUCCESS &&
           threads > 1;
  }

  void quantize(const QuantizeCall& call) override {
    CudaQueue(gpu_, call.options.stream, call.options.pdl)
        .launch(quantizers_.get(call.form), call, device_.units);
  }

  Buffer borrow(std::size_t bytes, Stream stream) override {
    const Buffer memory = CudaQueue(gpu_, stream, Pdl::off).borrow(bytes);
    // It is given back on a stream, which may be the default one of whichever GPU is current.
    return {memory.get(), [this, held = memory](void*) mutable {
              const CurrentGpu current(gpu_);
              held.reset();
            }};
  }

  void prepare_quantizer(const Quantization& form) override {
    const CurrentContext current(gpu_.context());
    quantizers_.get(form);
  }

  RoutingPasses prepare_routing(DType terms, const EpilogueOps& ops) override {
    const CurrentContext current(gpu_.context());
    return {[this, kernel = load_(jit::route_source(dialect(device_)))](const RouteParams& params,
                                                                        Stream stream, Pdl pdl) {
              CudaQueue(gpu_, stream, pdl).launch(kernel, params);
            },
            [this, kernel = load_(jit::combine_source(terms, ops, dialect(device_)))](
                const CombineParams& params, Stream stream, Pdl pdl) {
              CudaQueue(gpu_, stream, pdl).launch(kernel, params, device_.units);
            }};
  }

  void pack(PackPass pass, const PackParams& params, Stream stream) override {
    const CudaQueue queue(gpu_, stream, Pdl::off);
    queue.launch(load_(jit::pack_source(pass, dialect(device_))), pass, params);
  }

  Buffer allocate(std::size_t bytes) override {
    const CurrentContext current(gpu_.context());
    CUdeviceptr memory = 0;
    check(driver().cuMemAlloc(&memory, std::max<std::size_t>(bytes, 1)),
          fmt::format("allocate {} bytes", bytes));
    return {reinterpret_cast<void*>(memory), [&gpu = gpu_, id = gpu_.context_id(), memory](void*) {
              if (gpu.was_reset_since(id)) return;  // the address may now be another allocation's
              const CurrentGpu freeing(gpu);
              driver().cuMemFree(memory);
            }};
  }

  void copy(void* to, const void* from, std::size_t bytes) override {
    const CurrentContext current(gpu_.context());
    check(driver().cuMemcpy(reinterpret_cast<CUdeviceptr>(to), reinterpret_cast<CUdeviceptr>(from), bytes),
          "copy");
    check(driver().cuStreamSynchronize(nullptr), "copy");  // an upload may return once it is staged
  }

  void synchronize() override {
    const CurrentContext current(gpu_.context());
    check(driver().cuCtxSynchronize(), "finish its work");
  }

  Replay record(std::function<void(Stream)> enqueue) override {
    return [graph = std::make_shared<TimedGraph>(gpu_, enqueue)] { return graph->replay(); };
  }

 private:
  void ask(std::span<const KnownAnswer> questions) {
    const CurrentContext current(gpu_.context());
    const RelaxedCapture relaxed;
    const OwnStream own;
    CUstream stream = own.get();
    const auto enqueue_copy = driver().library.find<decltype(cuMemcpyAsync)>("cuMemcpyAsync");
    const auto copy_in_stream = [&](void* to, const void* from, std::size_t bytes) {
      check(
          enqueue_copy(reinterpret_cast<CUdeviceptr>(to), reinterpret_cast<CUdeviceptr>(from), bytes, stream),
          "copy");
      own.synchronize();
    };
    require_known_answers(
        *this, {stream, [&](std::size_t bytes) { return gpu_.borrow(bytes, stream); }, copy_in_stream},
        questions);
  }

  Kernel resolve(const detail::FusedKernels& fused, const void* symbol) {
    return gpu_.kernel(symbol, [find = fused.resolve, symbol, device = device_] {
      auto* function = static_cast<CUfunction>(find(symbol));
      if (function == nullptr) {
        fail(ErrorKind::device, "matmul: the file with the lambdas was not compiled for {} (sm_{})",
             device.name, device.architecture);
      }
      return function;
    });
  }

  Kernel fused_product(const detail::FusedKernels& fused, const Plan& plan) {
    const auto found =
        std::find_if(fused.products.begin(), fused.products.end(), [&](const detail::FusedKernel& kernel) {
          return kernel.config.family == plan.config.family && kernel.config.tiling == plan.config.tiling &&
                 kernel.takes(plan.kernel_problem);
        });
    return resolve(fused, found->symbol);
  }

  Kernel fused_reducer(const detail::FusedKernels& fused, const Problem& problem) {
    return resolve(fused, problem.mainloop().sums_integers() ? fused.integer_reducer : fused.float_reducer);
  }

  Device device_;
  const jit::Compiler& compiler_;
  jit::Cache cache_;
  Gpu& gpu_;
  LoadKernel load_ = [this](const jit::Source& source) {
    return gpu_.kernel(source, [&] { return cache_.get(source, compiler_).binary; });
  };
  Quantizers quantizers_{dialect(device_), load_};
};

}  // namespace

std::shared_ptr<Backend> open(std::optional<int> ordinal, const jit::Cache& cache) {
  return std::make_shared<CudaBackend>(choose_gpu(ordinal), cache);
}

Gpu& gpu_of(Backend& backend) { return static_cast<CudaBackend&>(backend).gpu(); }

void* load_kernel(Backend& backend, const jit::Source& source) {
  return static_cast<CudaBackend&>(backend).load(source);
}

}  // namespace matmux::cuda
