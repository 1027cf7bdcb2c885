#include "backend/metal/gpu.hpp"

#include "matmux/device/metal/params.hpp"
#include "support/absent_device.hpp"
#include "support/fail.hpp"

namespace matmux::metal {
namespace {

Device probe(Id gpu) {
  if (gpu == nullptr) throw AbsentDevice("Metal found no GPU");
  const AutoreleasePool pool;
  Device device = target("m5");
  device.name = string_of(send<Id>(gpu, "name"));
  // Older chips run Metal 4 too, but have no matrix units.
  if (!send<bool>(gpu, "supportsFamily:", kGpuFamilyApple10))
    throw AbsentDevice("it must be an Apple M5 or later, but it is " + device.name);
  // Metal reports neither the number of cores nor the bandwidth. They are guessed from the name: a Pro, Max
  // and Ultra each have up to twice as much as the one before.
  const int multiple = device.name.ends_with("Ultra") ? 8
                       : device.name.ends_with("Max") ? 4
                       : device.name.ends_with("Pro") ? 2
                                                      : 1;
  device.units *= multiple;
  device.memory_gb_per_s *= multiple;
  return device;
}

Object compile_options() {
  Object options(send<Id>(class_named("MTLCompileOptions"), "new"));
  // The default version follows the SDK of the program, and may lack tensors. The default maths loses NaNs.
  send(options.get(), "setLanguageVersion:", kLanguageVersion4_0);
  send(options.get(), "setMathMode:", kMathModeSafe);
  send(options.get(), "setMathFloatingPointFunctions:", kMathFloatingPointFunctionsPrecise);
  return options;
}

}  // namespace

Gpu::Gpu() : gpu_(first_gpu()), device_(probe(gpu_.get())) {}

Object Gpu::new_buffer(std::size_t bytes, UInt options) const {
  const AutoreleasePool pool;
  if (const auto most = send<UInt>(get(), "maxBufferLength"); bytes > most) {
    fail(ErrorKind::device, "a buffer on {} holds at most {} bytes, but {} are needed", device_.name, most,
         bytes);
  }
  Object buffer(send<Id>(get(), "newBufferWithLength:options:", max<UInt>(bytes, 1), options));
  if (!buffer) fail(ErrorKind::device, "{} has no room for {} bytes", device_.name, bytes);
  return buffer;
}

Id Gpu::pipeline(const jit::Source& source) {
  Slot& slot = [&]() -> Slot& {
    const std::lock_guard lock(mutex_);
    return pipelines_[source.text];
  }();
  const std::lock_guard lock(slot.mutex);
  if (!slot.pipeline) slot.pipeline = compile(source);
  return slot.pipeline.get();
}

Object Gpu::compile(const jit::Source& source) const {
  const AutoreleasePool pool;
  Id text = ns_string(source.text);
  if (text == nullptr) fail(ErrorKind::argument, "matmul: the epilogue and the sink must be UTF-8 text");
  Id error = nullptr;
  const Object library(
      send<Id>(get(), "newLibraryWithSource:options:error:", text, compile_options().get(), &error));
  if (!library) {
    fail(source.has_users_text ? ErrorKind::argument : ErrorKind::device, "Metal could not compile {}:\n{}",
         source.entry, description_of(error));
  }
  const Object function(send<Id>(library.get(), "newFunctionWithName:", ns_string(source.entry)));
  if (!function) fail(ErrorKind::device, "Metal's library has no function {}", source.entry);
  Object pipeline(send<Id>(get(), "newComputePipelineStateWithFunction:error:", function.get(), &error));
  if (!pipeline) fail(ErrorKind::device, "Metal could not load {}: {}", source.entry, description_of(error));

  // matmul2d is undefined on any other number of SIMD groups than it was compiled for.
  const auto width = send<UInt>(pipeline.get(), "threadExecutionWidth");
  const auto most = send<UInt>(pipeline.get(), "maxTotalThreadsPerThreadgroup");
  if (width != m5::kSimdWidth || most < m5::kThreads) {
    fail(ErrorKind::device, "{} needs {} threads in SIMD groups of {}, but {} gives it {} in groups of {}",
         source.entry, m5::kThreads, m5::kSimdWidth, device_.name, most, width);
  }
  return pipeline;
}

}  // namespace matmux::metal
