#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "backend/capture_mode.hpp"
#include "backend/cuda/driver.hpp"
#include "jit/loaded.hpp"

namespace matmux::cuda {

/// Lets this thread load a kernel or make a pool without spoiling a graph capture that is under way.
struct RelaxedCapture : ScopedCaptureMode<CUresult, CUstreamCaptureMode> {
  RelaxedCapture()
      : ScopedCaptureMode(driver().cuThreadExchangeStreamCaptureMode, CU_STREAM_CAPTURE_MODE_RELAXED) {}
};

/// A GPU's primary context, loaded kernels and pool of scratch memory. They last until the process ends,
/// since a caller's graph, or work in a stream, may outlive every Context.
class Gpu {
 public:
  static Gpu& get(CUdevice handle);
  explicit Gpu(CUdevice handle);

  [[nodiscard]] CUdevice handle() const { return handle_; }
  [[nodiscard]] CUcontext context() const { return context_; }
  [[nodiscard]] bool overlaps_launches() const { return architecture_ >= 90; }
  [[nodiscard]] int architecture() const { return architecture_; }

  CUfunction kernel(const jit::Source& source, const std::function<std::string()>& compile);

  /// Lets a kernel have all the shared memory that there is.
  void grant_shared_memory(CUfunction function) const;

  /// Memory for the work that `stream` is given until the result is destroyed. Under capture it is the
  /// graph's own.
  std::shared_ptr<void> borrow(std::size_t bytes, CUstream stream);

 private:
  CUdevice handle_;
  CUcontext context_ = nullptr;
  int architecture_;
  jit::LoadedKernels<CUfunction> kernels_;
  std::once_flag has_pool_;
  CUmemoryPool pool_ = nullptr;
};

int attribute_of(CUdevice handle, CUdevice_attribute which);

}  // namespace matmux::cuda
