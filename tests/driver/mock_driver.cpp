// NVIDIA's driver as R535 has it: only the symbols of CUDA 12.2, and a refusal for whatever came later.
// Memory is the host's, and kernels do nothing.
#include "tests/driver/mock_driver.hpp"

#include <cuda.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <span>
#include <vector>

#undef cuEventElapsedTime

namespace {

int setting(const char* name, int otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? static_cast<int>(std::strtol(text, nullptr, 10)) : otherwise;
}

template <class T, class Value>
CUresult give(T* to, Value value) {
  *to = value;
  return CUDA_SUCCESS;
}

CUresult count(std::atomic<int>& counter) {
  ++counter;
  return CUDA_SUCCESS;
}

std::atomic<unsigned long long> last_id = 0;

}  // namespace

struct CUctx_st {
  std::atomic<unsigned long long> id;  ///< zero while it is destroyed
};

struct CUgraph_st {
  std::vector<CUuserObject> objects;
};

struct CUuserObject_st {
  void* data;
  CUhostFn destroy;
};

struct CUstream_st {
  CUgraph capture = nullptr;
  cuuint64_t capture_id = 0;
};

namespace {

std::array<CUctx_st, matmux::mock::kGpus> contexts;
thread_local std::vector<CUcontext> stack;

unsigned long long current_id() { return stack.empty() ? 0 : stack.back()->id.load(); }
bool lacks_pools() { return !stack.empty() && stack.back() == &contexts[matmux::mock::kGpuWithoutPools]; }

}  // namespace

matmux::mock::Driver matmux::mock::driver{setting("MOCK_DRIVER_VERSION", 12020), 0, 0, 0, 0, 0, 0, 0};

void matmux::mock::reset_devices() {
  for (CUctx_st& context : contexts) context.id = 0;
}

using matmux::mock::driver;

// The label gives the function the driver's symbol, whatever the header makes of that name.
#define SUCCEEDS(symbol)                 \
  CUresult mock_##symbol() asm(#symbol); \
  CUresult mock_##symbol() { return CUDA_SUCCESS; }

// clang-format off
SUCCEEDS(cuCtxSynchronize) SUCCEEDS(cuDeviceGetUuid_v2) SUCCEEDS(cuEventCreate) SUCCEEDS(cuEventDestroy_v2)
SUCCEEDS(cuEventQuery) SUCCEEDS(cuEventRecordWithFlags) SUCCEEDS(cuFuncGetAttribute) SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuGraphExecDestroy) SUCCEEDS(cuGraphInstantiateWithFlags) SUCCEEDS(cuGraphLaunch)
SUCCEEDS(cuMemPoolSetAttribute) SUCCEEDS(cuStreamQuery) SUCCEEDS(cuStreamSynchronize)
SUCCEEDS(cuTensorMapEncodeTiled) SUCCEEDS(cuThreadExchangeStreamCaptureMode)
    // clang-format on

    extern "C" {
  CUresult cuInit(unsigned) { return setting("MOCK_GPUS", 1) == 0 ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS; }
  CUresult cuDriverGetVersion(int* version) { return give(version, driver.version.load()); }
  CUresult cuGetErrorString(CUresult, const char** text) { return give(text, "the mock refused"); }
  CUresult cuDeviceGetCount(int* gpus) { return give(gpus, setting("MOCK_GPUS", matmux::mock::kGpus)); }
  CUresult cuDeviceGet(CUdevice * gpu, int ordinal) { return give(gpu, ordinal); }

  CUresult cuDeviceGetName(char* name, int length, CUdevice) {
    std::strncpy(name, "Mock GPU", length);
    return CUDA_SUCCESS;
  }

  CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice gpu) {
    const int architecture = setting("MOCK_ARCHITECTURE", 90);
    switch (which) {
      case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return give(value, architecture / 10);
      case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return give(value, architecture % 10);
      case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return give(value, 132);
      case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return give(value, 2619000);
      case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return give(value, 5120);
      case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return give(value, 232448);
      case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
        return give(value, gpu != matmux::mock::kGpuWithoutPools);
      default: return CUDA_ERROR_INVALID_VALUE;
    }
  }

  CUresult cuDevicePrimaryCtxRetain(CUcontext * context, CUdevice gpu) {
    ++driver.calls_about_contexts;
    if (contexts[gpu].id == 0) contexts[gpu].id = ++last_id;
    return give(context, &contexts[gpu]);
  }

  CUresult cuDevicePrimaryCtxRelease(CUdevice) { return count(driver.calls_about_contexts); }

  CUresult cuCtxGetCurrent(CUcontext * context) {
    ++driver.calls_about_contexts;
    return give(context, stack.empty() ? nullptr : stack.back());
  }

  CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
    ++driver.calls_about_contexts;
    *id = context != nullptr ? context->id.load() : current_id();
    return *id != 0 ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
  }

  CUresult cuCtxGetDevice(CUdevice * gpu) { return give(gpu, stack.back() - contexts.data()); }

  CUresult cuCtxPushCurrent(CUcontext context) {
    stack.push_back(context);
    return count(driver.calls_about_contexts);
  }

  CUresult cuCtxPopCurrent(CUcontext*) {
    stack.pop_back();
    return count(driver.calls_about_contexts);
  }

  /// A module or a function is the id of the context that loaded it. CUDA 13 raised the version of the ELF
  /// ABI to 8 for every chip, which before R580 only Blackwell has.
  CUresult cuModuleLoadData(CUmodule * module, const void* image) {
    const auto* header = static_cast<const char*>(image);
    if (std::memcmp(header, "\177ELF", 4) != 0) return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
    if (header[8] > 7 && driver.version < 13000 && setting("MOCK_ARCHITECTURE", 90) < 100)
      return CUDA_ERROR_INVALID_IMAGE;
    ++driver.modules;
    return give(module, reinterpret_cast<CUmodule>(current_id()));
  }

  CUresult cuModuleGetFunction(CUfunction * function, CUmodule module, const char*) {
    return give(function, reinterpret_cast<CUfunction>(module));
  }

  CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void**, void**) {
    if (current_id() == 0 || function != reinterpret_cast<CUfunction>(current_id()))
      return CUDA_ERROR_INVALID_HANDLE;
    for (const CUlaunchAttribute& attribute : std::span(config->attrs, config->numAttrs)) {
      if (attribute.id != CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) continue;
      if (driver.version < 12050) return CUDA_ERROR_INVALID_VALUE;
      ++driver.launches_with_a_carveout;
    }
    return count(driver.launches);
  }

  CUresult cuPointerGetAttributes(unsigned, CUpointer_attribute*, void** answers, CUdeviceptr address) {
    return give(static_cast<CUdeviceptr*>(answers[0]), address);
  }

  CUresult cuMemAlloc(CUdeviceptr * memory, std::size_t bytes) {
    if (current_id() == 0) return CUDA_ERROR_CONTEXT_IS_DESTROYED;
    ++driver.allocations;
    return give(memory, reinterpret_cast<CUdeviceptr>(std::aligned_alloc(256, (bytes + 255) / 256 * 256)));
  }

  CUresult cuMemFree(CUdeviceptr memory) {
    std::free(reinterpret_cast<void*>(memory));
    return count(driver.frees);
  }

  CUresult cuMemHostAlloc(void** memory, std::size_t bytes, unsigned) {
    return give(memory, std::malloc(bytes));
  }
  CUresult cuMemFreeHost(void* memory) { return cuMemFree(reinterpret_cast<CUdeviceptr>(memory)); }

  CUresult cuMemPoolCreate(CUmemoryPool*, const CUmemPoolProps*) {
    return lacks_pools() ? CUDA_ERROR_NOT_SUPPORTED : CUDA_SUCCESS;
  }

  CUresult cuMemAllocFromPoolAsync(CUdeviceptr * memory, std::size_t bytes, CUmemoryPool, CUstream) {
    return cuMemAlloc(memory, bytes);
  }

  CUresult cuMemFreeAsync(CUdeviceptr memory, CUstream) { return cuMemFree(memory); }

  CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, std::size_t bytes) {
    std::memcpy(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), bytes);
    return CUDA_SUCCESS;
  }

  CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, std::size_t bytes, CUstream) {
    return cuMemcpy(to, from, bytes);
  }

  CUresult cuStreamCreate(CUstream * stream, unsigned) { return give(stream, new CUstream_st); }

  CUresult cuStreamDestroy(CUstream stream) {
    delete stream;
    return CUDA_SUCCESS;
  }

  CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
    return give(stream, CUstream_st{new CUgraph_st, ++last_id});
  }

  CUresult cuStreamEndCapture(CUstream stream, CUgraph * graph) {
    *graph = stream->capture;
    return give(stream, CUstream_st{});
  }

  CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus * status) {
    const bool is_active = stream != nullptr && stream->capture != nullptr;
    return give(status, is_active ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE);
  }

  CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus * status, cuuint64_t * id,
                                     CUgraph * graph, const CUgraphNode**, std::size_t*) {
    if (stream != nullptr) {
      *id = stream->capture_id;
      *graph = stream->capture;
    }
    return cuStreamIsCapturing(stream, status);
  }

  CUresult cuStreamWaitEvent(CUstream stream, CUevent, unsigned) {
    if (stream != nullptr && stream->capture != nullptr) return CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
    return count(driver.waits_for_events);
  }

  CUresult cuEventElapsedTime(float* milliseconds, CUevent, CUevent) { return give(milliseconds, 2.0F); }

  CUresult cuUserObjectCreate(CUuserObject * object, void* data, CUhostFn destroy, unsigned, unsigned) {
    return give(object, new CUuserObject_st{data, destroy});
  }

  CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned, unsigned) {
    graph->objects.push_back(object);
    return CUDA_SUCCESS;
  }

  CUresult cuGraphDestroy(CUgraph graph) {
    for (CUuserObject object : graph->objects) {
      object->destroy(object->data);
      delete object;
    }
    delete graph;
    return CUDA_SUCCESS;
  }
}
