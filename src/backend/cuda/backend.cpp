#include "backend/cuda/backend.hpp"

#include <array>
#include <cmath>
#include <map>
#include <mutex>

#include "backend/cuda/graph.hpp"
#include "backend/cuda/launch.hpp"
#include "backend/cuda/nvrtc.hpp"
#include "backend/cuda/source.hpp"
#include "matmux/device/sm90/geometry.hpp"

namespace matmux::cuda {
namespace {

constexpr int kOldestArchitecture = 80;

CUdevice choose_gpu(std::optional<int> ordinal) {
  check(driver().cuInit(0), "start");
  CUdevice gpu = 0;
  CUcontext current = nullptr;
  driver().cuCtxGetCurrent(&current);
  if (!ordinal && current != nullptr && driver().cuCtxGetDevice(&gpu) == CUDA_SUCCESS) return gpu;
  int count = 0;
  check(driver().cuDeviceGetCount(&count), "count the GPUs");
  if (ordinal.value_or(0) >= count) {
    fail(ErrorKind::device, "there is no cuda:{}: the driver sees {} GPU(s)", ordinal.value_or(0), count);
  }
  check(driver().cuDeviceGet(&gpu, ordinal.value_or(0)), "find the GPU");
  return gpu;
}

Device probe(CUdevice gpu) {
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    check(driver().cuDeviceGetAttribute(&value, which, gpu), "query the GPU");
    return value;
  };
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
    fail(ErrorKind::device, "the GPU must be sm_80 or later, but {} is sm_{}", device.name,
         device.architecture);
  }
  return device;
}

int driver_version() {
  int version = 0;
  check(driver().cuDriverGetVersion(&version), "report its version");
  return version;
}

/// Lets this thread load a kernel without spoiling a graph capture that is under way.
class RelaxedCapture {
 public:
  RelaxedCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

/// A GPU's primary context and loaded kernels. They last until the process ends, since a caller's graph, or
/// work in a stream, may outlive every Context.
class Gpu {
 public:
  static Gpu& get(CUdevice handle) {
    static std::mutex mutex;
    static auto& gpus = *new std::map<CUdevice, Gpu>;
    const std::lock_guard lock(mutex);
    return gpus.try_emplace(handle, handle).first->second;
  }

  explicit Gpu(CUdevice handle) {
    check(driver().cuDevicePrimaryCtxRetain(&context_, handle), "open the GPU");
  }

  [[nodiscard]] CUcontext context() const { return context_; }

  /// Threads that want one kernel share one compilation, and others are not held up by it.
  CUfunction kernel(const jit::Source& source, const std::function<std::string()>& compile,
                    int shared_bytes) {
    Slot& slot = [&]() -> Slot& {
      const std::lock_guard lock(mutex_);
      return kernels_[source.entry];
    }();
    const std::lock_guard lock(slot.mutex);
    if (slot.function == nullptr) slot.function = load(compile(), source.entry, shared_bytes);
    return slot.function;
  }

 private:
  struct Slot {
    std::mutex mutex;
    CUfunction function = nullptr;
  };

  [[nodiscard]] CUfunction load(const std::string& binary, const std::string& entry, int shared_bytes) const {
    const CurrentContext current(context_);
    const RelaxedCapture relaxed;
    CUmodule module = nullptr;
    CUfunction function = nullptr;
    check(driver().cuModuleLoadData(&module, binary.data()), "load " + entry);
    check(driver().cuModuleGetFunction(&function, module, entry.c_str()), "find " + entry);
    if (shared_bytes > 0) {
      check(driver().cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                        shared_bytes),
            "grant shared memory");
      // Kernels overlap on an SM only if they divide it between L1 and shared memory in the same way.
      check(driver().cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                                        CU_SHAREDMEM_CARVEOUT_MAX_SHARED),
            "grant shared memory");
    }
    return function;
  }

  CUcontext context_ = nullptr;
  std::mutex mutex_;
  std::map<std::string, Slot> kernels_;
};

class CudaBackend final : public Backend {
 public:
  CudaBackend(CUdevice handle, jit::Cache cache)
      : device_(probe(handle)),
        compiler_(nvrtc(driver_version())),
        cache_(std::move(cache)),
        gpu_(Gpu::get(handle)) {}

  [[nodiscard]] const Device& device() const override { return device_; }
  [[nodiscard]] std::string compiler() const override { return compiler_.identity(); }

  Launcher prepare(const Problem& problem, const Plan& plan) override {
    const jit::Source source = kernel_source(problem, plan, device_);
    const int most_shared =
        plan.schedule.shared_bytes > 0 ? sm90::kSharedPerSm - sm90::kSharedReservedPerBlock : 0;
    CUfunction function = gpu_.kernel(
        source, [&] { return cache_.get(source, compiler_).binary; }, most_shared);
    return [context = gpu_.context(),
            prepared = Prepared{function, problem, plan.config, plan.schedule}](const Call& call) {
      const CurrentContext current(context);
      launch(prepared, call);
    };
  }

  Buffer allocate(std::size_t bytes) override {
    const CurrentContext current(gpu_.context());
    CUdeviceptr memory = 0;
    check(driver().cuMemAlloc(&memory, std::max<std::size_t>(bytes, 1)),
          fmt::format("allocate {} bytes", bytes));
    return {reinterpret_cast<void*>(memory), [context = gpu_.context(), memory](void*) {
              const CurrentContext freeing(context);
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
    return [graph = std::make_shared<TimedGraph>(gpu_.context(), enqueue)] { return graph->replay(); };
  }

 private:
  Device device_;
  const jit::Compiler& compiler_;
  jit::Cache cache_;
  Gpu& gpu_;
};

}  // namespace

std::shared_ptr<Backend> open(std::optional<int> ordinal, const jit::Cache& cache) {
  return std::make_shared<CudaBackend>(choose_gpu(ordinal), cache);
}

}  // namespace matmux::cuda
