#pragma once

#include <cuda.h>

#include <string_view>

#include "support/shared_library.hpp"

namespace matmux::cuda {

struct Driver {
  SharedLibrary library{"the NVIDIA driver", {"libcuda.so.1"}};
  MATMUX_IMPORT(cuInit);
  MATMUX_IMPORT(cuDriverGetVersion);
  MATMUX_IMPORT(cuGetErrorString);
  MATMUX_IMPORT(cuDeviceGet);
  MATMUX_IMPORT(cuDeviceGetCount);
  MATMUX_IMPORT(cuDeviceGetName);
  MATMUX_IMPORT(cuDeviceGetUuid);
  MATMUX_IMPORT(cuDeviceGetAttribute);
  MATMUX_IMPORT(cuDevicePrimaryCtxRetain);
  MATMUX_IMPORT(cuCtxGetCurrent);
  MATMUX_IMPORT(cuCtxGetDevice);
  MATMUX_IMPORT(cuCtxPushCurrent);
  MATMUX_IMPORT(cuCtxPopCurrent);
  MATMUX_IMPORT(cuCtxSynchronize);
  MATMUX_IMPORT(cuModuleLoadData);
  MATMUX_IMPORT(cuModuleGetFunction);
  MATMUX_IMPORT(cuFuncGetAttribute);
  MATMUX_IMPORT(cuFuncSetAttribute);
  MATMUX_IMPORT(cuTensorMapEncodeTiled);
  MATMUX_IMPORT(cuLaunchKernelEx);
  MATMUX_IMPORT(cuPointerGetAttributes);
  MATMUX_IMPORT(cuMemAlloc);
  MATMUX_IMPORT(cuMemFree);
  MATMUX_IMPORT(cuMemHostAlloc);
  MATMUX_IMPORT(cuMemFreeHost);
  MATMUX_IMPORT(cuMemPoolCreate);
  MATMUX_IMPORT(cuMemPoolSetAttribute);
  MATMUX_IMPORT(cuMemAllocFromPoolAsync);
  MATMUX_IMPORT(cuMemFreeAsync);
  MATMUX_IMPORT(cuMemcpy);
  MATMUX_IMPORT(cuStreamCreate);
  MATMUX_IMPORT(cuStreamDestroy);
  MATMUX_IMPORT(cuStreamSynchronize);
  MATMUX_IMPORT(cuStreamIsCapturing);
  MATMUX_IMPORT(cuStreamBeginCapture);
  MATMUX_IMPORT(cuStreamEndCapture);
  MATMUX_IMPORT(cuThreadExchangeStreamCaptureMode);
  MATMUX_IMPORT(cuGraphInstantiateWithFlags);
  MATMUX_IMPORT(cuGraphLaunch);
  MATMUX_IMPORT(cuGraphDestroy);
  MATMUX_IMPORT(cuGraphExecDestroy);
  MATMUX_IMPORT(cuEventCreate);
  MATMUX_IMPORT(cuEventDestroy);
  MATMUX_IMPORT(cuEventRecordWithFlags);
  MATMUX_IMPORT(cuEventElapsedTime);
};

/// Throws if there is none.
inline const Driver& driver() {
  static const Driver instance;
  return instance;
}

[[noreturn]] inline void fail_to(std::string_view action, CUresult result,
                                 decltype(Driver::cuGetErrorString) explain) {
  const char* text = nullptr;
  explain(result, &text);
  fail(ErrorKind::device, "CUDA could not {}: {} (error {})", action,
       text != nullptr ? text : "unknown error", static_cast<int>(result));
}

inline void check(CUresult result, std::string_view action) {
  if (result != CUDA_SUCCESS) fail_to(action, result, driver().cuGetErrorString);
}

/// Makes a context current for a scope, and then leaves the thread as it was.
class CurrentContext {
 public:
  explicit CurrentContext(CUcontext context) {
    CUcontext current = nullptr;
    driver().cuCtxGetCurrent(&current);
    // If this fails, so does the call that needs the context, and that one reports it.
    pushed_ = current != context && driver().cuCtxPushCurrent(context) == CUDA_SUCCESS;
  }
  CurrentContext(const CurrentContext&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;
  ~CurrentContext() {
    CUcontext popped = nullptr;
    if (pushed_) pop_(&popped);
  }

 private:
  decltype(Driver::cuCtxPopCurrent) pop_ = driver().cuCtxPopCurrent;
  bool pushed_ = false;
};

/// For set-up work, which in the default stream would spoil a capture, or wait behind other threads'.
class OwnStream {
 public:
  OwnStream() { check(driver().cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING), "create a stream"); }
  OwnStream(const OwnStream&) = delete;
  OwnStream& operator=(const OwnStream&) = delete;
  ~OwnStream() { destroy_(stream_); }

  [[nodiscard]] CUstream get() const { return stream_; }
  void synchronize() const { check(driver().cuStreamSynchronize(stream_), "finish its work"); }

 private:
  decltype(Driver::cuStreamDestroy) destroy_ = driver().cuStreamDestroy;
  CUstream stream_ = nullptr;
};

}  // namespace matmux::cuda
