#pragma once

#include <memory>
#include <string_view>

#include "backend/capture_mode.hpp"
#include "backend/hip/api.hpp"
#include "support/shared_library.hpp"
#include "support/text.hpp"

namespace matmux::hip {

/// Where a part of ROCm may be: on the search path, in $ROCM_PATH, or in /opt/rocm.
inline std::vector<std::string> rocm_locations(std::string_view directory,
                                               const std::vector<std::string>& files) {
  std::vector<std::string> locations = files;
  for (const std::string& root : {environment("ROCM_PATH"), std::string("/opt/rocm")}) {
    for (const std::string& file : files) {
      if (!root.empty()) locations.push_back(fmt::format("{}/{}/{}", root, directory, file));
    }
  }
  return locations;
}

/// A version that the process has loaded comes first, since its streams and memory belong to that one.
inline std::vector<std::string> rocm_libraries(const std::vector<std::string>& files) {
  for (const std::string& file : files) {
    if (::dlopen(file.c_str(), RTLD_LAZY | RTLD_NOLOAD) != nullptr) return {file};
  }
  return rocm_locations("lib", files);
}

struct Runtime {
  SharedLibrary library =
      open_driver("the HIP runtime", rocm_libraries({"libamdhip64.so.7", "libamdhip64.so.6"}));
  MATMUX_IMPORT(hipGetErrorString);
  MATMUX_IMPORT(hipGetLastError);
  MATMUX_IMPORT(hipGetDeviceCount);
  MATMUX_IMPORT(hipGetDevice);
  MATMUX_IMPORT(hipSetDevice);
  MATMUX_IMPORT(hipDeviceGetName);
  MATMUX_IMPORT(hipDeviceGetAttribute);
  MATMUX_IMPORT(hipDeviceSynchronize);
  MATMUX_IMPORT(hipModuleLoadData);
  MATMUX_IMPORT(hipModuleGetFunction);
  MATMUX_IMPORT(hipModuleLaunchKernel);
  MATMUX_IMPORT(hipMalloc);
  MATMUX_IMPORT(hipFree);
  MATMUX_IMPORT(hipMemcpyAsync);
  MATMUX_IMPORT(hipPointerGetAttribute);
  MATMUX_IMPORT(hipMemPoolCreate);
  MATMUX_IMPORT(hipMemPoolSetAttribute);
  MATMUX_IMPORT(hipMallocFromPoolAsync);
  MATMUX_IMPORT(hipFreeAsync);
  MATMUX_IMPORT(hipStreamCreateWithFlags);
  MATMUX_IMPORT(hipStreamDestroy);
  MATMUX_IMPORT(hipStreamSynchronize);
  MATMUX_IMPORT(hipStreamIsCapturing);
  MATMUX_IMPORT(hipStreamBeginCapture);
  MATMUX_IMPORT(hipStreamEndCapture);
  MATMUX_IMPORT(hipThreadExchangeStreamCaptureMode);
  MATMUX_IMPORT(hipGraphInstantiateWithFlags);
  MATMUX_IMPORT(hipGraphLaunch);
  MATMUX_IMPORT(hipGraphDestroy);
  MATMUX_IMPORT(hipGraphExecDestroy);
  MATMUX_IMPORT(hipEventCreate);
  MATMUX_IMPORT(hipEventRecord);
  MATMUX_IMPORT(hipEventElapsedTime);
  MATMUX_IMPORT(hipEventDestroy);
};

/// Throws if the HIP runtime cannot be loaded.
inline const Runtime& runtime() {
  static const Runtime instance;
  return instance;
}

/// HIP also keeps a failure for the thread's next hipGetLastError(), where the caller would take it for
/// theirs.
inline bool succeeded(int status) {
  if (status != 0) runtime().hipGetLastError();
  return status == 0;
}

inline void check(int status, std::string_view action) {
  if (!succeeded(status)) {
    fail(ErrorKind::device, "HIP could not {}: {} (error {})", action, runtime().hipGetErrorString(status),
         status);
  }
}

/// A stream, an event or a graph, with the function that destroys it.
using Handle = std::unique_ptr<void, int (*)(void*)>;

/// A stream that does not synchronise with the default stream.
inline Handle make_stream() {
  void* stream = nullptr;
  check(runtime().hipStreamCreateWithFlags(&stream, kStreamNonBlocking), "create a stream");
  return {stream, runtime().hipStreamDestroy};
}

/// Makes a GPU current for a scope, and then leaves the thread as it was.
class CurrentDevice {
 public:
  explicit CurrentDevice(int ordinal) {
    // If this fails, so does the call that needs the GPU, and that one reports it.
    is_changed_ = runtime().hipGetDevice(&previous_) == 0 && previous_ != ordinal && set_(ordinal) == 0;
  }
  CurrentDevice(const CurrentDevice&) = delete;
  CurrentDevice& operator=(const CurrentDevice&) = delete;
  ~CurrentDevice() {
    if (is_changed_) set_(previous_);
  }

 private:
  decltype(Runtime::hipSetDevice) set_ = runtime().hipSetDevice;
  int previous_ = 0;
  bool is_changed_ = false;
};

/// Lets this thread load a kernel or allocate without spoiling a graph capture that is under way.
struct RelaxedCapture : ScopedCaptureMode<int, int> {
  RelaxedCapture() : ScopedCaptureMode(runtime().hipThreadExchangeStreamCaptureMode, kCaptureRelaxed) {}
};

}  // namespace matmux::hip
