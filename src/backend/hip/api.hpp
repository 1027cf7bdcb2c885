// The part of HIP's C interface that matmux uses, as ROCm 6 and 7 have it. Declaring it here lets the library
// be built without ROCm. Handles are void*, enumerations are int, and a status of 0 is success.
#pragma once

#include <cstddef>

namespace matmux::hip {

constexpr int kErrorNoDevice = 100;
constexpr int kAttributeMajor = 23;
constexpr int kAttributeMemoryBusBits = 59;
constexpr int kAttributeMemoryKilohertz = 60;
constexpr int kAttributeMinor = 61;
constexpr int kAttributeComputeUnits = 63;
constexpr int kPointerOnDevice = 3;
constexpr int kCopyAnyWay = 4;
constexpr int kPoolReleaseThreshold = 4;
constexpr unsigned kStreamNonBlocking = 1;
constexpr int kCaptureThreadLocal = 1;
constexpr int kCaptureRelaxed = 2;
constexpr int kCaptureActive = 1;

struct PoolProperties {
  int allocation_type = 1;  // pinned
  int handle_types = 0;
  int location_type = 1;  // a device
  int device = 0;
  void* windows_security = nullptr;
  unsigned char reserved[64] = {};
};

}  // namespace matmux::hip

extern "C" {
const char* hipGetErrorString(int status);
int hipGetLastError();
int hipGetDeviceCount(int* count);
int hipGetDevice(int* device);
int hipSetDevice(int device);
int hipDeviceGetName(char* name, int capacity, int device);
int hipDeviceGetAttribute(int* value, int attribute, int device);
int hipDeviceSynchronize();

int hipModuleLoadData(void** module, const void* code_object);
int hipModuleGetFunction(void** function, void* module, const char* name);
int hipModuleLaunchKernel(void* function, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z,
                          unsigned threads_x, unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                          void* stream, void** arguments, void** extra);

int hipMalloc(void** memory, std::size_t bytes);
int hipFree(void* memory);
int hipMemcpyAsync(void* to, const void* from, std::size_t bytes, int direction, void* stream);
int hipPointerGetAttribute(void* value, int attribute, void* address);
int hipMemPoolCreate(void** pool, const matmux::hip::PoolProperties* properties);
int hipMemPoolSetAttribute(void* pool, int attribute, void* value);
int hipMallocFromPoolAsync(void** memory, std::size_t bytes, void* pool, void* stream);
int hipFreeAsync(void* memory, void* stream);

int hipStreamCreateWithFlags(void** stream, unsigned flags);
int hipStreamDestroy(void* stream);
int hipStreamSynchronize(void* stream);
int hipStreamIsCapturing(void* stream, int* capture_status);
int hipStreamBeginCapture(void* stream, int mode);
int hipStreamEndCapture(void* stream, void** graph);
int hipThreadExchangeStreamCaptureMode(int* mode);
int hipGraphInstantiateWithFlags(void** executable, void* graph, unsigned long long flags);
int hipGraphLaunch(void* executable, void* stream);
int hipGraphDestroy(void* graph);
int hipGraphExecDestroy(void* executable);
int hipEventCreate(void** event);
int hipEventRecord(void* event, void* stream);
int hipEventElapsedTime(float* milliseconds, void* start, void* stop);
int hipEventDestroy(void* event);

const char* hiprtcGetErrorString(int status);
int hiprtcCreateProgram(void** program, const char* text, const char* name, int header_count,
                        const char* const* header_texts, const char* const* header_names);
int hiprtcDestroyProgram(void** program);
int hiprtcCompileProgram(void* program, int flag_count, const char* const* flags);
int hiprtcGetProgramLogSize(void* program, std::size_t* size);
int hiprtcGetProgramLog(void* program, char* log);
int hiprtcGetCodeSize(void* program, std::size_t* size);
int hiprtcGetCode(void* program, char* code_object);
}
