// HIP and hipRTC, as far as matmux uses them. Work is done at once, unless it is being captured.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "backend/hip/api.hpp"
#include "jit/command.hpp"
#include "tests/cdna/model/model.hpp"

namespace {

constexpr int kInvalid = 1;

struct Gpu {
  const char* name;
  int chip;
  int units;
  bool drops_kernels = false;
};

constexpr Gpu kGpus[] = {{"Model of MI300X", 942, 304},
                         {"Model of MI355X", 950, 256},
                         {"Model of MI100", 908, 120},
                         {"Model of a broken MI300X", 942, 304, true},
                         {"", 942, 228},
                         {"AMD Radeon Graphics", 950, 256}};

int first_gpu() noexcept {
  const char* chosen = std::getenv("MATMUX_MODEL_GPU");
  return chosen != nullptr ? chosen[0] - '0' : 0;
}

thread_local int current_gpu = first_gpu();

using Graph = std::vector<std::function<void()>>;
using Time = std::chrono::steady_clock::time_point;

struct Stream {
  std::unique_ptr<Graph> capture;
};

Graph* capture_of(void* stream) {
  return stream != nullptr ? static_cast<Stream*>(stream)->capture.get() : nullptr;
}

int enqueue(void* stream, std::function<void()> work) {
  if (Graph* graph = capture_of(stream)) {
    graph->push_back(std::move(work));
  } else {
    work();
  }
  return 0;
}

std::mutex memory_mutex;
std::map<char*, std::size_t, std::greater<>> allocations;

template <class T>
int destroy(void* handle) {
  delete static_cast<T*>(handle);
  return 0;
}

template <class T, class U>
int give(T* to, U value) {
  *to = value;
  return 0;
}

struct Program {
  std::string text;
  std::string log{};
  std::string code{};
};

int copy_out(char* to, const std::string& bytes) {
  bytes.copy(to, bytes.size());
  return 0;
}

/// An entry for each `extern "C" ... void NAME(`.
std::string entries_of(const std::string& text) {
  std::string entries;
  for (std::size_t at = 0; (at = text.find("extern \"C\"", at)) != std::string::npos;) {
    at = text.find("void ", at) + 5;
    entries += "\nMODEL_ENTRY(" + text.substr(at, text.find('(', at) - at) + ")";
  }
  return entries;
}

}  // namespace

using namespace matmux::hip;

extern "C" {

const char* hipGetErrorString(int /*status*/) { return "invalid argument"; }
int hipGetLastError() { return 0; }
int hipGetDeviceCount(int* count) { return give(count, int{std::size(kGpus)}); }
int hipGetDevice(int* device) { return give(device, current_gpu); }
int hipSetDevice(int device) { return give(&current_gpu, device); }
int hipDeviceSynchronize() { return 0; }

int hipDeviceGetName(char* name, int capacity, int device) {
  std::strncpy(name, kGpus[device].name, capacity);
  return 0;
}

int hipDeviceGetAttribute(int* value, int attribute, int device) {
  const Gpu& gpu = kGpus[device];
  switch (attribute) {
    case kAttributeMajor: return give(value, gpu.chip / 100);
    case kAttributeMinor: return give(value, gpu.chip / 10 % 10);
    case kAttributeComputeUnits: return give(value, gpu.units);
    case kAttributeMemoryBusBits: return give(value, 8192);
    case kAttributeMemoryKilohertz: return give(value, 1300000);
    default: return kInvalid;
  }
}

/// A code object is its size, and a shared library. The file stays open, since its name must stay its own.
int hipModuleLoadData(void** module, const void* code_object) {
  std::size_t size = 0;
  std::memcpy(&size, code_object, sizeof size);
  const int file = ::memfd_create("kernel", MFD_CLOEXEC);
  if (::write(file, static_cast<const char*>(code_object) + sizeof size, size) < 0) return kInvalid;
  *module = ::dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
  return *module != nullptr ? 0 : kInvalid;
}

int hipModuleGetFunction(void** function, void* module, const char* name) {
  *function = ::dlsym(module, (std::string(name) + "_entry").c_str());
  return *function != nullptr ? 0 : kInvalid;
}

int hipModuleLaunchKernel(void* function, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z,
                          unsigned threads_x, unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                          void* stream, void** arguments, void** /*extra*/) {
  const auto& entry = *static_cast<const model::Entry*>(function);
  const bool is_flat = blocks_y * blocks_z * threads_y * threads_z == 1 && shared_bytes == 0;
  if (entry.chip != kGpus[current_gpu].chip || !is_flat || std::size_t{blocks_x} * threads_x >> 32 != 0)
    return kInvalid;
  if (kGpus[current_gpu].drops_kernels) return 0;
  const auto argument = [&](int i) {
    return std::string(static_cast<char*>(arguments[i]), entry.argument_sizes[i]);
  };
  return enqueue(stream, [=, &entry, first = argument(0), second = argument(1)]() mutable {
    void* const copies[] = {first.data(), second.data()};
    model::run_grid(entry, copies, blocks_x, threads_x);
  });
}

int hipMalloc(void** memory, std::size_t bytes) {
  if (::posix_memalign(memory, 256, bytes) != 0) return kInvalid;
  const std::lock_guard lock(memory_mutex);
  return give(&allocations[static_cast<char*>(*memory)], bytes);
}

int hipFree(void* memory) {
  const std::lock_guard lock(memory_mutex);
  allocations.erase(static_cast<char*>(memory));
  std::free(memory);
  return 0;
}

int hipMemcpyAsync(void* to, const void* from, std::size_t bytes, int /*direction*/, void* stream) {
  return enqueue(stream, [=] { std::memcpy(to, from, bytes); });
}

int hipPointerGetAttribute(void* value, int attribute, void* address) {
  const std::lock_guard lock(memory_mutex);
  const auto below = allocations.lower_bound(static_cast<char*>(address));
  const bool is_ours = below != allocations.end() && address < below->first + below->second;
  return is_ours && attribute == kPointerOnDevice ? give(static_cast<void**>(value), address) : kInvalid;
}

int hipMemPoolCreate(void** pool, const PoolProperties* /*properties*/) { return give(pool, &allocations); }
int hipMemPoolSetAttribute(void* /*pool*/, int /*attribute*/, void* /*value*/) { return 0; }

int hipMallocFromPoolAsync(void** memory, std::size_t bytes, void* /*pool*/, void* stream) {
  if (hipMalloc(memory, bytes) != 0) return kInvalid;
  return enqueue(stream, [bytes, borrowed = *memory] { std::memset(borrowed, 0xff, bytes); });
}

/// A graph keeps its memory for as long as it lives.
int hipFreeAsync(void* memory, void* stream) {
  return enqueue(stream, [owner = std::shared_ptr<void>(memory, hipFree)] {});
}

int hipStreamCreateWithFlags(void** stream, unsigned /*flags*/) { return give(stream, new Stream); }
int hipStreamDestroy(void* stream) { return destroy<Stream>(stream); }
int hipStreamSynchronize(void* stream) { return capture_of(stream) != nullptr ? kInvalid : 0; }
int hipThreadExchangeStreamCaptureMode(int* /*mode*/) { return 0; }

int hipStreamIsCapturing(void* stream, int* capture_status) {
  return give(capture_status, capture_of(stream) != nullptr ? kCaptureActive : 0);
}

int hipStreamBeginCapture(void* stream, int /*mode*/) {
  static_cast<Stream*>(stream)->capture = std::make_unique<Graph>();
  return 0;
}

int hipStreamEndCapture(void* stream, void** graph) {
  return give(graph, static_cast<Stream*>(stream)->capture.release());
}

int hipGraphInstantiateWithFlags(void** executable, void* graph, unsigned long long /*flags*/) {
  return give(executable, new Graph(*static_cast<Graph*>(graph)));
}

int hipGraphLaunch(void* executable, void* stream) {
  for (const std::function<void()>& work : *static_cast<Graph*>(executable)) enqueue(stream, work);
  return 0;
}

int hipGraphDestroy(void* graph) { return destroy<Graph>(graph); }
int hipGraphExecDestroy(void* executable) { return destroy<Graph>(executable); }
int hipEventCreate(void** event) { return give(event, new Time); }
int hipEventRecord(void* event, void* /*stream*/) {
  return give(static_cast<Time*>(event), Time::clock::now());
}
int hipEventDestroy(void* event) { return destroy<Time>(event); }

int hipEventElapsedTime(float* milliseconds, void* start, void* stop) {
  const std::chrono::duration<float, std::milli> taken =
      *static_cast<Time*>(stop) - *static_cast<Time*>(start);
  return give(milliseconds, taken.count());
}

const char* hiprtcGetErrorString(int /*status*/) { return "invalid input"; }

/// The headers are the library's own, which run_compiler() has too.
int hiprtcCreateProgram(void** program, const char* text, const char* /*name*/, int /*header_count*/,
                        const char* const* /*header_texts*/, const char* const* /*header_names*/) {
  return give(program, new Program{text});
}

int hiprtcDestroyProgram(void** program) { return destroy<Program>(*program); }

int hiprtcCompileProgram(void* program, int /*flag_count*/, const char* const* flags) {
  const std::string chip = std::strchr(flags[0], '=') + 1;  // --offload-arch
  Program& p = *static_cast<Program*>(program);
  // Unrolled, a kernel takes longer to compile than it saves.
  const matmux::jit::CommandResult result = matmux::jit::run_compiler(
      {MODEL_CLANG, "-std=c++20", "-O1", "-mllvm", "-pragma-unroll-threshold=0", "-w", "-D__" + chip + "__",
       "-include", MODEL_BUILTINS, "-fno-strict-aliasing", "-fvisibility=hidden", "-fPIC", "-shared",
       "-nostdlib", "-fuse-ld=lld", MODEL_LIBRARY, "-xc++"},
      p.text + entries_of(p.text));
  p.log = result.log;
  if (!result.binary) return kInvalid;
  const std::size_t size = result.binary->size();
  p.code = std::string(reinterpret_cast<const char*>(&size), sizeof size) + *result.binary;
  return 0;
}

int hiprtcGetProgramLogSize(void* program, std::size_t* size) {
  return give(size, static_cast<Program*>(program)->log.size() + 1);
}
int hiprtcGetCodeSize(void* program, std::size_t* size) {
  return give(size, static_cast<Program*>(program)->code.size());
}
int hiprtcGetProgramLog(void* program, char* log) {
  return copy_out(log, static_cast<Program*>(program)->log);
}
int hiprtcGetCode(void* program, char* code_object) {
  return copy_out(code_object, static_cast<Program*>(program)->code);
}
}
