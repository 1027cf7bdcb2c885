// Makes a Hopper card pass for a B200, in a program that is started with this library in LD_PRELOAD. matmux
// finds the driver and NVRTC by dlsym, so the library under test is the one that ships.
//
//   MATMUX_MODEL_ASSEMBLER  the command that runs assemble.py, one word a line
//   MATMUX_MODEL_SMS        how many SMs the card has
//   MATMUX_MODEL_PLANT      a subtile of the kernel's source, a bar, and the bug to put in its place
#include <nvrtc.h>

#include <cstdlib>

#include "backend/cuda/driver.hpp"
#include "jit/command.hpp"
#include "support/text.hpp"
#include "tests/sm100/model/state.hpp"

namespace matmux::model {
namespace {

const int kKeptFromChildren = ::unsetenv("LD_PRELOAD");

/// The function that `kStandIn` stands in for.
template <auto kStandIn>
decltype(kStandIn) real = nullptr;

[[noreturn]] void stop(std::string_view why) {
  fmt::print(stderr, "sm100 model: {}\n", why);
  std::_Exit(EXIT_FAILURE);
}

CUresult attribute(int* value, CUdevice_attribute which, CUdevice gpu) {
  const CUresult result = real<attribute>(value, which, gpu);
  if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = 10;
  if (which == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
    *value = parse_number<int>(environment("MATMUX_MODEL_SMS")).value_or(148);
  return result;
}

CUresult name(char* to, int length, CUdevice /*gpu*/) {
  *fmt::format_to_n(to, length - 1, "Model of a B200").out = '\0';
  return CUDA_SUCCESS;
}

nvrtcResult create(nvrtcProgram* program, const char* text, const char* title, int count,
                   const char* const* headers, const char* const* names) {
  const std::string plant = environment("MATMUX_MODEL_PLANT");
  if (plant.empty()) return real<create>(program, text, title, count, headers, names);
  const auto parts = split(plant, '|');
  std::vector<const char*> planted(headers, headers + count);
  std::string faulty;
  for (const char*& header : planted) {
    const std::size_t at = std::string_view(header).find(parts.front());
    if (at == std::string_view::npos) continue;
    if (!faulty.empty()) stop("the place for the bug is in two headers");
    header = faulty.assign(header).replace(at, parts.front().size(), parts.back()).c_str();
  }
  if (faulty.empty()) stop("the place for the bug is in no header");
  return real<create>(program, text, title, count, planted.data(), names);
}

/// Stops at PTX.
nvrtcResult compile(nvrtcProgram program, int count, const char* const* flags) {
  std::vector<const char*> changed(flags, flags + count);
  for (const char*& flag : changed) {
    if (std::string_view(flag).starts_with("-arch=")) flag = "-arch=compute_100a";
  }
  return real<compile>(program, count, changed.data());
}

CUresult load(CUmodule* module, const void* ptx) {
  const std::string command = environment("MATMUX_MODEL_ASSEMBLER");
  const auto words = split(command, '\n');
  const jit::CommandResult result =
      jit::run_compiler({words.begin(), words.end()}, static_cast<const char*>(ptx));
  if (!result.binary) stop(result.log);
  return real<load>(module, result.binary->data());
}

CUdeviceptr make_pool() {
  const cuda::Driver& cu = cuda::driver();
  CUdeviceptr pool = 0;
  cuda::check(cu.cuMemAlloc(&pool, sizeof(Pool)), "allocate the model");
  cuda::check(cu.library.find<decltype(cuMemsetD8)>("cuMemsetD8_v2")(pool, 0, sizeof(Pool)),
              "clear the model");
  cuda::check(cu.cuCtxSynchronize(), "clear the model");
  return pool;
}

/// Every kernel has two parameters, and one that is on the model has a third.
CUresult launch(const CUlaunchConfig* config, CUfunction kernel, void** arguments, void** extra) {
  static const auto describe =
      cuda::driver().library.find<decltype(cuFuncGetParamInfo)>("cuFuncGetParamInfo");
  static CUdeviceptr pool = make_pool();  // for the known answers, and so outside any capture
  std::size_t offset = 0;
  std::size_t size = 0;
  if (describe(kernel, 2, &offset, &size) != CUDA_SUCCESS)
    return real<launch>(config, kernel, arguments, extra);
  CUlaunchConfig wider = *config;
  wider.blockDimX += kCoreThreads;
  void* longer[] = {arguments[0], arguments[1], &pool};
  return real<launch>(&wider, kernel, longer, extra);
}

template <auto kStandIn>
void* stand_in(void* function) {
  real<kStandIn> = reinterpret_cast<decltype(kStandIn)>(function);
  return reinterpret_cast<void*>(kStandIn);
}

}  // namespace
}  // namespace matmux::model

extern "C" void* dlsym(void* library, const char* symbol) noexcept {
  using namespace matmux::model;
  static const auto find = reinterpret_cast<decltype(&dlsym)>(::dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34"));
  const std::string_view wanted = symbol;
  if (wanted == "nvrtcGetCUBIN") return find(library, "nvrtcGetPTX");
  if (wanted == "nvrtcGetCUBINSize") return find(library, "nvrtcGetPTXSize");
  void* const function = find(library, symbol);
  if (wanted == "cuDeviceGetAttribute") return stand_in<attribute>(function);
  if (wanted == "cuDeviceGetName") return stand_in<name>(function);
  if (wanted == "nvrtcCreateProgram") return stand_in<create>(function);
  if (wanted == "nvrtcCompileProgram") return stand_in<compile>(function);
  if (wanted == "cuModuleLoadData") return stand_in<load>(function);
  if (wanted == "cuLaunchKernelEx") return stand_in<launch>(function);
  return function;
}
