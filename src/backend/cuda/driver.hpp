#pragma once

#include <cuda.h>

#include <string_view>

#include "backend/capture_mode.hpp"
#include "support/shared_library.hpp"

namespace matmux::cuda {

/// Every function here must be in R535, the oldest driver that is supported. The mock in tests/driver has no
/// others.
struct Driver {
  SharedLibrary library = open_driver("the NVIDIA driver", {"libcuda.so.1"});
  MATMUX_IMPORT(cuInit);
  MATMUX_IMPORT(cuDriverGetVersion);
  MATMUX_IMPORT(cuGetErrorString);
  MATMUX_IMPORT(cuDeviceGet);
  MATMUX_IMPORT(cuDeviceGetCount);
  MATMUX_IMPORT(cuDeviceGetName);
  MATMUX_IMPORT(cuDeviceGetUuid);
  MATMUX_IMPORT(cuDeviceGetAttribute);
  MATMUX_IMPORT(cuDevicePrimaryCtxRetain);
  MATMUX_IMPORT(cuDevicePrimaryCtxRelease);
  MATMUX_IMPORT(cuCtxGetCurrent);
  MATMUX_IMPORT(cuCtxGetId);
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
  MATMUX_IMPORT(cuStreamQuery);
  MATMUX_IMPORT(cuStreamWaitEvent);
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
  MATMUX_IMPORT(cuEventQuery);
  MATMUX_IMPORT(cuUserObjectCreate);
  MATMUX_IMPORT(cuGraphRetainUserObject);
  // CUDA 13's header maps these two names to versions that came after R535.
  using ElapsedTime = CUresult(float*, CUevent, CUevent);
  using CaptureInfo = CUresult(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*, const CUgraphNode**,
                               std::size_t*);
  ElapsedTime* elapsed_time = library.find<ElapsedTime>("cuEventElapsedTime");
  CaptureInfo* capture_info = library.find<CaptureInfo>("cuStreamGetCaptureInfo_v2");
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

/// The newest CUDA that the driver knows, such as 12020 for R535's 12.2.
inline int driver_version() {
  int version = 0;
  check(driver().cuDriverGetVersion(&version), "report its version");
  return version;
}

inline int attribute_of(CUdevice gpu, CUdevice_attribute which) {
  int value = 0;
  check(driver().cuDeviceGetAttribute(&value, which, gpu), "query the GPU");
  return value;
}

/// From cuCtxGetId. cudaDeviceReset() destroys a GPU's primary context with all that it holds. The next one
/// has the same handle, and only this tells the two apart.
using ContextId = unsigned long long;

/// Lets this thread load a kernel or make a pool without spoiling a graph capture that is under way.
struct RelaxedCapture : ScopedCaptureMode<CUresult, CUstreamCaptureMode> {
  RelaxedCapture()
      : ScopedCaptureMode(driver().cuThreadExchangeStreamCaptureMode, CU_STREAM_CAPTURE_MODE_RELAXED) {}
};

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
