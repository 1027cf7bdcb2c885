#include "backend/cuda/gpu.hpp"

#include "backend/queue.hpp"

namespace matmux::cuda {

int attribute_of(CUdevice handle, CUdevice_attribute which) {
  int value = 0;
  check(driver().cuDeviceGetAttribute(&value, which, handle), "query the GPU");
  return value;
}

Gpu& Gpu::get(CUdevice handle) {
  static std::mutex mutex;
  static auto& gpus = *new std::map<CUdevice, Gpu>;
  const std::lock_guard lock(mutex);
  return gpus.try_emplace(handle, handle).first->second;
}

Gpu::Gpu(CUdevice handle)
    : handle_(handle),
      architecture_(10 * attribute_of(handle, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                    attribute_of(handle, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)) {
  check(driver().cuDevicePrimaryCtxRetain(&context_, handle), "open the GPU");
}

CUfunction Gpu::kernel(const jit::Source& source, const std::function<std::string()>& compile) {
  return kernels_.get(source, [&] {
    const std::string binary = compile();
    const CurrentContext current(context_);
    const RelaxedCapture relaxed;
    CUmodule module = nullptr;
    CUfunction function = nullptr;
    check(driver().cuModuleLoadData(&module, binary.data()), "load " + source.entry);
    check(driver().cuModuleGetFunction(&function, module, source.entry.c_str()), "find " + source.entry);
    if (source.uses_dynamic_shared_memory) grant_shared_memory(function);
    return function;
  });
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

std::shared_ptr<void> Gpu::borrow(std::size_t bytes, CUstream stream) {
  if (bytes == 0) return nullptr;
  const RelaxedCapture relaxed;
  std::call_once(has_pool_, [&] {
    CUmemPoolProps properties{};
    properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties.location.id = handle_;
    cuuint64_t retained = kRetainedScratchBytes;
    check(driver().cuMemPoolCreate(&pool_, &properties), "make a pool of scratch memory");
    check(driver().cuMemPoolSetAttribute(pool_, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &retained),
          "size the pool of scratch memory");
  });
  CUdeviceptr memory = 0;
  check(driver().cuMemAllocFromPoolAsync(&memory, bytes, pool_, stream), "borrow scratch memory");
  return {reinterpret_cast<void*>(memory), [memory, stream](void*) {
            const RelaxedCapture returning;
            driver().cuMemFreeAsync(memory, stream);
          }};
}

}  // namespace matmux::cuda
