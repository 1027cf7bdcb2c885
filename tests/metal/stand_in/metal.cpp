// The Foundation and Metal classes that the back end uses. Work runs as late as Metal would allow, and
// nothing is retained that Metal need not retain, so a missing wait or reference shows.
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <new>
#include <utility>
#include <vector>

#include "tests/metal/stand_in/object.hpp"
#include "tests/metal/stand_in/shader.hpp"

namespace stand_in {
namespace {

using UInt = unsigned long;

const Machine& machine() { return metal_stand_in().machine; }

struct String : Object {
  std::string text;

  explicit String(std::string from) : text(std::move(from)) {}
  const char* utf8() { return text.c_str(); }
  STAND_IN_METHODS({"UTF8String", method<&String::utf8>()})
};

struct Error : Object {
  std::string text;

  explicit Error(std::string from) : text(std::move(from)) {}
  Object* description() { return (new String(text))->autorelease(); }
  STAND_IN_METHODS({"localizedDescription", method<&Error::description>()})
};

Object* nil_with(const std::string& why, Object** error) {
  *error = (new Error(why))->autorelease();
  return nullptr;
}

struct Buffer : Object {
  /// GPU addresses are the CPU's plus this, so that neither passes for the other.
  static constexpr UInt kGpuOffset = UInt{0xa5a5} << 48;
  /// Larger buffers are left untouched, since tests use only a few of their pages.
  static constexpr UInt kMostPoisoned = 1 << 26;
  static constexpr std::align_val_t kAlignment{256};

  UInt bytes;
  UInt options;
  void* memory = ::operator new(bytes, kAlignment);

  Buffer(UInt length, UInt resource_options) : bytes(length), options(resource_options) {
    if (bytes <= kMostPoisoned) std::memset(memory, 0xff, bytes);
  }
  ~Buffer() override { ::operator delete(memory, kAlignment); }
  UInt length() { return bytes; }
  UInt storage_mode() { return options >> 4 & 15; }
  UInt hazard_tracking_mode() { return (options >> 8 & 3) == 1 ? 1 : 2; }
  void* contents() { return storage_mode() == 0 ? memory : nullptr; }
  UInt gpu_address() { return reinterpret_cast<UInt>(memory) + kGpuOffset; }
  STAND_IN_METHODS({"length", method<&Buffer::length>()}, {"storageMode", method<&Buffer::storage_mode>()},
                   {"hazardTrackingMode", method<&Buffer::hazard_tracking_mode>()},
                   {"contents", method<&Buffer::contents>()}, {"gpuAddress", method<&Buffer::gpu_address>()})
};

struct CompileOptions : Object {
  UInt version = 0x30002;
  UInt math_mode = 2;
  UInt functions = 0;

  void set_version(UInt value) { version = value; }
  void set_math_mode(UInt value) { math_mode = value; }
  void set_functions(UInt value) { functions = value; }
  STAND_IN_METHODS({"setLanguageVersion:", method<&CompileOptions::set_version>()},
                   {"setMathMode:", method<&CompileOptions::set_math_mode>()},
                   {"setMathFloatingPointFunctions:", method<&CompileOptions::set_functions>()})
};

struct Function : Object {
  const Shader& shader;

  explicit Function(const Shader& of) : shader(of) {}
  STAND_IN_METHODS()
};

struct Library : Object {
  const Shader& shader;

  explicit Library(const Shader& of) : shader(of) {}
  Object* new_function(Object* name) {
    return as<String>(name).text == shader.entry ? new Function(shader) : nullptr;
  }
  STAND_IN_METHODS({"newFunctionWithName:", method<&Library::new_function>()})
};

struct Pipeline : Object {
  const Shader& shader;

  explicit Pipeline(const Shader& of) : shader(of) {}
  UInt simd_width() { return 32; }
  UInt most_threads() { return machine().most_threads; }
  STAND_IN_METHODS({"threadExecutionWidth", method<&Pipeline::simd_width>()},
                   {"maxTotalThreadsPerThreadgroup", method<&Pipeline::most_threads>()})
};

struct Dispatch {
  Object* pipeline = nullptr;
  std::vector<UInt> words;
  std::vector<Object*> resident;
  UInt threadgroup_bytes = 0;
  Grid groups{};
  UInt threads = 0;

  void execute() {
    for (Object* resource : resident) {
      auto& buffer = as<Buffer>(resource);
      for (UInt& word : words) word -= word - buffer.gpu_address() < buffer.bytes ? Buffer::kGpuOffset : 0;
    }
    // An address in any other buffer stays out of the CPU's reach, and faults.
    run(as<Pipeline>(pipeline).shader, words.data(), groups, threads, threadgroup_bytes);
  }
};

struct CommandBuffer;

/// Committed, and not yet run. The GPU holds a reference to each.
std::deque<CommandBuffer*>& committed() {
  static auto& all = *new std::deque<CommandBuffer*>;
  return all;
}

void run_oldest();

/// As if from commandBufferWithUnretainedReferences.
struct CommandBuffer : Object {
  enum Status : std::uint8_t { kNotEnqueued = 0, kCommitted = 2, kCompleted = 4, kError = 5 };

  Status state = kNotEnqueued;
  bool is_encoding = false;
  std::vector<Dispatch> dispatches;
  std::string fault;

  Object* encoder();
  void commit() {
    require(state == kNotEnqueued && !is_encoding, "a command buffer was committed twice, or while encoding");
    state = kCommitted;
    retain();
    committed().push_back(this);
    if (committed().size() > 64) run_oldest();
  }
  void wait() {
    require(state != kNotEnqueued, "a wait for an uncommitted command buffer would never end");
    while (state == kCommitted) run_oldest();
  }
  UInt status() { return state; }
  Object* error() { return state == kError ? (new Error(fault))->autorelease() : nullptr; }
  /// The clock counts dispatches.
  double start_time() { return state == kCompleted ? 100 : 0; }
  double end_time() { return state == kCompleted ? 100 + double(dispatches.size()) : 0; }
  STAND_IN_METHODS({"computeCommandEncoder", method<&CommandBuffer::encoder>()},
                   {"commit", method<&CommandBuffer::commit>()},
                   {"waitUntilCompleted", method<&CommandBuffer::wait>()},
                   {"status", method<&CommandBuffer::status>()}, {"error", method<&CommandBuffer::error>()},
                   {"GPUStartTime", method<&CommandBuffer::start_time>()},
                   {"GPUEndTime", method<&CommandBuffer::end_time>()})
};

void run_oldest() {
  CommandBuffer* commands = committed().front();
  committed().pop_front();
  commands->fault = machine().gpu_fault;
  commands->state = commands->fault.empty() ? CommandBuffer::kCompleted : CommandBuffer::kError;
  for (Dispatch& dispatch : commands->dispatches) {
    if (commands->fault.empty()) dispatch.execute();
  }
  commands->release();
}

struct Encoder : Object {
  Object* commands;
  Dispatch next;

  explicit Encoder(Object* of) : commands(of) {}
  void set_pipeline(Object* pipeline) { next.pipeline = &as<Pipeline>(pipeline); }
  void set_bytes(const void* bytes, UInt length, UInt index) {
    require(length <= 4096 && length % sizeof(UInt) == 0 && index == 0, "setBytes has a bad length or index");
    next.words.resize(length / sizeof(UInt));
    std::memcpy(next.words.data(), bytes, length);
  }
  void set_threadgroup_memory(UInt length, UInt index) {
    require(length <= 32768 && length % 16 == 0 && index == 0,
            "threadgroup memory has a bad length or index");
    next.threadgroup_bytes = length;
  }
  void use(Object* resource, UInt usage) {
    require(usage >= 1 && usage <= 3, "a resource's usage is neither read nor write");
    next.resident.push_back(&as<Buffer>(resource));
  }
  void dispatch(Grid groups, Grid threads) {
    require(std::min({groups.width, groups.height, groups.depth}) > 0, "a grid is empty");
    next.groups = groups;
    next.threads = threads.width * threads.height * threads.depth;
    as<CommandBuffer>(commands).dispatches.push_back(next);
  }
  void end() { as<CommandBuffer>(std::exchange(commands, nullptr)).is_encoding = false; }
  STAND_IN_METHODS({"setComputePipelineState:", method<&Encoder::set_pipeline>()},
                   {"setBytes:length:atIndex:", method<&Encoder::set_bytes>()},
                   {"setThreadgroupMemoryLength:atIndex:", method<&Encoder::set_threadgroup_memory>()},
                   {"useResource:usage:", method<&Encoder::use>()},
                   {"dispatchThreadgroups:threadsPerThreadgroup:", method<&Encoder::dispatch>()},
                   {"endEncoding", method<&Encoder::end>()})
};

Object* CommandBuffer::encoder() {
  require(state == kNotEnqueued && !is_encoding, "a command buffer is committed, or has an encoder already");
  if (machine().nil_selector == "computeCommandEncoder") return nullptr;
  is_encoding = true;
  return (new Encoder(this))->autorelease();
}

struct CommandQueue : Object {
  Object* command_buffer() {
    return machine().nil_selector == "commandBuffer" ? nullptr : (new CommandBuffer)->autorelease();
  }
  STAND_IN_METHODS({"commandBuffer", method<&CommandQueue::command_buffer>()})
};

struct Device : Object {
  Object* name() { return (new String(machine().gpu))->autorelease(); }
  bool supports(long family) { return family > 1000 && UInt(family) <= machine().gpu_family; }
  UInt longest_buffer() { return UInt{1} << 34; }
  Object* new_queue() { return machine().nil_selector == "newCommandQueue" ? nullptr : new CommandQueue; }
  Object* new_buffer(UInt length, UInt options) {
    require(length > 0 && length <= longest_buffer(), "a buffer is empty or too long");
    return machine().nil_selector == "newBufferWithLength:options:" ? nullptr : new Buffer(length, options);
  }
  Object* new_library(Object* source, Object* options, Object** error) {
    const auto& how = as<CompileOptions>(options);
    require(how.math_mode == 0 && how.functions == 1, "fast maths would lose NaNs and infinities");
    if (how.version != 0x40000 || machine().nil_selector == "newLibraryWithSource:options:error:")
      return nil_with("use of undeclared identifier 'mpp'", error);
    const Shader& shader = compile(as<String>(source).text);
    return shader.kernel != nullptr ? new Library(shader) : nil_with(shader.log, error);
  }
  Object* new_pipeline(Object* function, Object** error) {
    if (machine().nil_selector == "newComputePipelineStateWithFunction:error:")
      return nil_with("the compiler service crashed", error);
    return new Pipeline(as<Function>(function).shader);
  }
  STAND_IN_METHODS({"name", method<&Device::name>()}, {"supportsFamily:", method<&Device::supports>()},
                   {"maxBufferLength", method<&Device::longest_buffer>()},
                   {"newCommandQueue", method<&Device::new_queue>()},
                   {"newBufferWithLength:options:", method<&Device::new_buffer>()},
                   {"newLibraryWithSource:options:error:", method<&Device::new_library>()},
                   {"newComputePipelineStateWithFunction:error:", method<&Device::new_pipeline>()})
};

struct DeviceArray : Object {
  Object* first() { return machine().gpu.empty() ? nullptr : (new Device)->autorelease(); }
  STAND_IN_METHODS({"firstObject", method<&DeviceArray::first>()})
};

struct StringClass : Object {
  /// No UTF-8 has the byte 0xff, which is as far as this looks.
  Object* from_utf8(const char* text) {
    return std::strchr(text, '\xff') != nullptr ? nullptr : (new String(text))->autorelease();
  }
  STAND_IN_METHODS({"stringWithUTF8String:", method<&StringClass::from_utf8>()})
};

struct CompileOptionsClass : Object {
  Object* make() { return new CompileOptions; }
  STAND_IN_METHODS({"new", method<&CompileOptionsClass::make>()})
};

std::size_t live_objects() {
  const std::lock_guard lock(runtime_lock());
  while (!committed().empty()) run_oldest();
  return count_alive();
}

[[gnu::destructor]] void require_all_released() {
  if (const std::size_t count = live_objects(); count > 0) {
    std::fprintf(stderr, "the stand-in for Metal: %zu objects were never released\n", count);
    std::_Exit(1);
  }
}

}  // namespace

extern "C" {

Controls& metal_stand_in() {
  static Controls& controls = *new Controls{{}, live_objects};
  return controls;
}

Object* MTLCopyAllDevices() {
  const std::lock_guard lock(runtime_lock());
  return new DeviceArray;
}

/// A class lasts only as long as the pool, so that it does not count as a leak.
Object* objc_getClass(const char* name) {
  const std::lock_guard lock(runtime_lock());
  if (std::string_view(name) == "NSString") return (new StringClass)->autorelease();
  require(std::string_view(name) == "MTLCompileOptions", "unknown class");
  return (new CompileOptionsClass)->autorelease();
}
}

}  // namespace stand_in
