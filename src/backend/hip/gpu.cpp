#include "backend/hip/gpu.hpp"

#include <algorithm>
#include <cstdint>
#include <map>

namespace matmux::hip {

Gpu& Gpu::get(int ordinal) {
  static std::mutex mutex;
  static auto& gpus = *new std::map<int, Gpu>;
  const std::lock_guard lock(mutex);
  return gpus.try_emplace(ordinal, ordinal).first->second;
}

Kernel Gpu::kernel(const jit::Source& source, const std::function<std::string()>& compile) {
  return kernels_.get(source.text, [&] {
    // The runtime may go on reading a code object after it has loaded it.
    auto binary = std::make_unique<std::string>(compile());
    const CurrentDevice current(ordinal_);
    const RelaxedCapture relaxed;
    void* module = nullptr;
    Kernel function = nullptr;
    check(runtime().hipModuleLoadData(&module, binary->data()), "load " + source.entry);
    {
      const std::lock_guard lock(mutex_);
      code_objects_.push_back(std::move(binary));
    }
    check(runtime().hipModuleGetFunction(&function, module, source.entry.c_str()), "find " + source.entry);
    return function;
  });
}

Buffer Gpu::borrow(std::size_t bytes, Stream stream) {
  const RelaxedCapture relaxed;
  std::call_once(has_pool_, [&] {
    const PoolProperties properties{.device = ordinal_};
    std::uint64_t retained = kRetainedScratchBytes;
    check(runtime().hipMemPoolCreate(&pool_, &properties), "make a pool of scratch memory");
    check(runtime().hipMemPoolSetAttribute(pool_, kPoolReleaseThreshold, &retained),
          "size the pool of scratch memory");
  });
  void* memory = nullptr;
  check(runtime().hipMallocFromPoolAsync(&memory, bytes, pool_, stream), "borrow scratch memory");
  return {memory, [stream](void* borrowed) {
            const RelaxedCapture returning;
            runtime().hipFreeAsync(borrowed, stream);
          }};
}

void HipQueue::copy(void* to, const void* from, std::size_t bytes) const {
  check(runtime().hipMemcpyAsync(to, from, bytes, kCopyAnyWay, stream_), "copy");
  check(runtime().hipStreamSynchronize(stream_), "copy");
}

/// HIP limits a grid to 2^32 threads. These kernels declare their LDS statically, so they ask for no dynamic
/// LDS.
void HipQueue::enqueue(Kernel kernel, const Grid& grid, const void* params, const void* hooks) const {
  const auto blocks =
      static_cast<unsigned>(std::clamp<std::int64_t>(grid.blocks, 1, kMaxExtent / grid.threads));
  const void* arguments[] = {params, hooks};
  check(runtime().hipModuleLaunchKernel(kernel, blocks, 1, 1, grid.threads, 1, 1, 0, stream_,
                                        const_cast<void**>(arguments), nullptr),
        "launch a kernel");
}

bool HipQueue::reaches(const void* address) const {
  void* mapped = nullptr;
  return succeeded(runtime().hipPointerGetAttribute(static_cast<void*>(&mapped), kPointerOnDevice,
                                                    const_cast<void*>(address))) &&
         mapped == address;
}

bool HipQueue::is_capturing() const {
  int status = 0;
  return succeeded(runtime().hipStreamIsCapturing(stream_, &status)) && status == kCaptureActive;
}

}  // namespace matmux::hip
