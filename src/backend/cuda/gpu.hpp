#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>

#include "backend/cuda/driver.hpp"
#include "backend/cuda/scratch_pool.hpp"
#include "jit/loaded.hpp"

namespace matmux::cuda {

/// A kernel that can be loaded again after cudaDeviceReset(). On CUDA, this is what a `Kernel` points to.
struct LoadedKernel {
  std::function<CUfunction()> load;
  std::mutex loading;
  std::atomic<CUfunction> function;
  std::atomic<ContextId> context_id;  ///< of the context that `function` belongs to
};

/// A GPU's primary context, loaded kernels and pool of scratch memory. They last until the process ends,
/// since a caller's graph, or work in a stream, may outlive every Context.
class Gpu {
 public:
  static Gpu& get(CUdevice handle);
  explicit Gpu(CUdevice handle);

  [[nodiscard]] CUdevice handle() const { return handle_; }
  [[nodiscard]] int architecture() const { return architecture_; }
  [[nodiscard]] bool overlaps_launches() const { return architecture_ >= 90; }

  /// Whether a launch may ask for its own division of an SM between L1 and shared memory.
  [[nodiscard]] bool takes_carveout_at_launch() const { return takes_carveout_at_launch_; }

  /// The primary context, made anew if the device was reset. For the path of every call, see CurrentGpu.
  [[nodiscard]] CUcontext context() const;

  /// The primary context's id, when it was last seen.
  [[nodiscard]] ContextId context_id() const { return context_id_; }

  /// Whether a reset has destroyed the context of that id, and so freed all that was made in it.
  [[nodiscard]] bool was_reset_since(ContextId id) const;

  LoadedKernel* kernel(const jit::Source& source, const std::function<std::string()>& compile);

  /// A kernel that nvcc compiled into the caller's program. `resolve` finds it in the current context, and is
  /// kept.
  LoadedKernel* kernel(const void* symbol, const std::function<CUfunction()>& resolve);

  /// The GPU must be current.
  [[nodiscard]] CUfunction function_of(LoadedKernel& kernel) const {
    if (kernel.context_id != context_id_) load_again(kernel);
    return kernel.function;
  }

  /// Memory for the work that `stream` is given until the result is destroyed. Under capture it is the
  /// graph's own.
  std::shared_ptr<void> borrow(std::size_t bytes, CUstream stream) {
    return scratch_->borrow(bytes, stream, context_id_);
  }

 private:
  friend class CurrentGpu;

  [[nodiscard]] bool is_current() const {
    ContextId current = 0;
    return driver().cuCtxGetId(nullptr, &current) == CUDA_SUCCESS && current == context_id_;
  }

  CUresult retain_context() const;
  [[nodiscard]] bool push_context() const;
  [[nodiscard]] std::shared_ptr<LoadedKernel> load_first(std::function<CUfunction()> load) const;
  void load_again(LoadedKernel& kernel) const;

  /// Lets a kernel have all the shared memory that there is.
  void grant_shared_memory(CUfunction function) const;

  CUdevice handle_;
  int architecture_;
  bool takes_carveout_at_launch_;
  mutable std::atomic<CUcontext> context_ = nullptr;
  mutable std::atomic<ContextId> context_id_ = ~ContextId{0};
  jit::LoadedKernels<std::shared_ptr<LoadedKernel>> kernels_;
  std::unique_ptr<ScratchPool> scratch_;
};

/// Makes a GPU's primary context current for a scope. Where it already is, that takes one call of the driver,
/// which also shows that the device was not reset.
class CurrentGpu {
 public:
  explicit CurrentGpu(const Gpu& gpu) : pushed_(!gpu.is_current() && gpu.push_context()) {}
  CurrentGpu(const CurrentGpu&) = delete;
  CurrentGpu& operator=(const CurrentGpu&) = delete;
  ~CurrentGpu() {  // NOLINT(bugprone-exception-escape): driver() throws only on its first use
    CUcontext popped = nullptr;
    if (pushed_) driver().cuCtxPopCurrent(&popped);
  }

 private:
  bool pushed_;
};

}  // namespace matmux::cuda
