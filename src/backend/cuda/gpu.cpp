#include "backend/cuda/gpu.hpp"

#include <map>

namespace matmux::cuda {
namespace {

constexpr int kFirstDriverWithCarveoutAtLaunch = 12050;

}  // namespace

Gpu& Gpu::get(CUdevice handle) {
  static std::mutex mutex;
  static auto& gpus = *new std::map<CUdevice, Gpu>;
  const std::lock_guard lock(mutex);
  return gpus.try_emplace(handle, handle).first->second;
}

Gpu::Gpu(CUdevice handle)
    : handle_(handle),
      architecture_(10 * attribute_of(handle, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                    attribute_of(handle, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)),
      takes_carveout_at_launch_(driver_version() >= kFirstDriverWithCarveoutAtLaunch),
      scratch_(make_scratch_pool(handle)) {
  check(retain_context(), "open the GPU");
}

/// Retaining the primary context is what makes it, at first and after a reset. One reference to each is kept.
CUresult Gpu::retain_context() const {
  const RelaxedCapture relaxed;
  CUcontext primary = nullptr;
  ContextId id = 0;
  CUresult result = driver().cuDevicePrimaryCtxRetain(&primary, handle_);
  if (result == CUDA_SUCCESS) result = driver().cuCtxGetId(primary, &id);
  if (result != CUDA_SUCCESS) return result;
  context_ = primary;
  return context_id_.exchange(id) == id ? driver().cuDevicePrimaryCtxRelease(handle_) : CUDA_SUCCESS;
}

CUcontext Gpu::context() const {
  retain_context();  // if this fails, so does the call that needs the context, and that one reports it
  return context_;
}

bool Gpu::push_context() const {
  if (driver().cuCtxPushCurrent(context_) == CUDA_SUCCESS) {
    if (is_current()) return true;
    CUcontext stale = nullptr;
    driver().cuCtxPopCurrent(&stale);
  }
  return driver().cuCtxPushCurrent(context()) == CUDA_SUCCESS;
}

bool Gpu::was_reset_since(ContextId id) const {
  retain_context();
  return id != context_id_;
}

std::shared_ptr<LoadedKernel> Gpu::load_first(std::function<CUfunction()> load) const {
  const CurrentGpu current(*this);
  const RelaxedCapture relaxed;
  auto kernel = std::make_shared<LoadedKernel>();
  kernel->load = std::move(load);
  kernel->function = kernel->load();
  kernel->context_id = context_id();
  return kernel;
}

void Gpu::load_again(LoadedKernel& kernel) const {
  const std::lock_guard lock(kernel.loading);
  if (kernel.context_id == context_id_) return;
  const RelaxedCapture relaxed;
  kernel.function = kernel.load();
  kernel.context_id = context_id();
}

LoadedKernel* Gpu::kernel(const jit::Source& source, const std::function<std::string()>& compile) {
  const auto compile_and_load = [&] {
    return load_first(
        [this, binary = compile(), entry = source.entry, wants_shared = source.uses_dynamic_shared_memory] {
          CUmodule module = nullptr;
          CUfunction function = nullptr;
          check(driver().cuModuleLoadData(&module, binary.data()), "load " + entry);
          check(driver().cuModuleGetFunction(&function, module, entry.c_str()), "find " + entry);
          if (wants_shared) grant_shared_memory(function);
          return function;
        });
  };
  return kernels_.get(source.text, compile_and_load).get();
}

LoadedKernel* Gpu::kernel(const void* symbol, const std::function<CUfunction()>& resolve) {
  const auto load = [&] {
    return load_first([this, resolve] {
      CUfunction function = resolve();
      grant_shared_memory(function);
      return function;
    });
  };
  return kernels_.get(fmt::to_string(symbol), load).get();
}

void Gpu::grant_shared_memory(CUfunction function) const {
  int fixed = 0;
  check(driver().cuFuncGetAttribute(&fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function), "query a kernel");
  const int most = attribute_of(handle_, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) - fixed;
  check(driver().cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most),
        "grant shared memory");
  // Kernels overlap on an SM only if they divide it between L1 and shared memory in the same way.
  check(driver().cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                                    CU_SHAREDMEM_CARVEOUT_MAX_SHARED),
        "grant shared memory");
}

}  // namespace matmux::cuda
