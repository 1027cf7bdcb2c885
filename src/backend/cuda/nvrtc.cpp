#include "backend/cuda/nvrtc.hpp"

#include <fmt/ranges.h>
#include <nvrtc.h>

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>

#include "backend/cuda/driver.hpp"
#include "jit/program_text.hpp"
#include "support/fork.hpp"
#include "support/text.hpp"
#include "support/toolkit.hpp"

namespace matmux::cuda {
namespace {

namespace fs = std::filesystem;

/// NVRTC 12.4 rejects the "C" asm constraint, with which the kernels build the text of their
/// instructions. 12.5 compiles them, but serialises the wgmma of FP8 decode.
constexpr std::pair kOldestNvrtc{12, 6};

class Nvrtc final : public jit::Compiler {
 public:
  /// Throws unless it can compile the kernels for that architecture.
  Nvrtc(SharedLibrary opened, int architecture) : library(std::move(opened)) {
    check(nvrtcVersion(&major_, &minor_));
    if (std::pair{major_, minor_} < kOldestNvrtc) fail(ErrorKind::device, "{} is too old", identity());
    int count = 0;
    check(nvrtcGetNumSupportedArchs(&count));
    std::vector<int> known(count);
    check(nvrtcGetSupportedArchs(known.data()));
    if (!std::ranges::contains(known, architecture))
      fail(ErrorKind::device, "{} does not know sm_{}", identity(), architecture);
    load_builtins();
  }

  [[nodiscard]] std::string identity() const override { return fmt::format("NVRTC {}.{}", major_, minor_); }

  [[nodiscard]] jit::Compiled compile(const jit::Source& source) const override {
    jit::ProgramText text(source);
    nvrtcProgram program = nullptr;
    check(nvrtcCreateProgram(&program, source.text.c_str(), "matmux_kernel.cu",
                             static_cast<int>(text.header_names.size()), text.header_texts.data(),
                             text.header_names.data()));
    const std::unique_ptr<nvrtcProgram, decltype(nvrtcDestroyProgram)> owner(&program, nvrtcDestroyProgram);

    // NVRTC's own cache would repeat ours, and a hit in it leaves the log empty.
    if (std::pair{major_, minor_} >= std::pair{12, 9}) text.flags.push_back("--no-cache");
    const nvrtcResult result =
        nvrtcCompileProgram(program, static_cast<int>(text.flags.size()), text.flags.data());

    const std::string log = jit::output_of(program, nvrtcGetProgramLogSize, nvrtcGetProgramLog);
    if (result != NVRTC_SUCCESS) fail_to_compile(source, log);
    return {.binary = jit::output_of(program, nvrtcGetCUBINSize, nvrtcGetCUBIN),
            .slowdown = find_slowdowns(log)};
  }

 private:
  /// NVRTC asks the loader for its builtins by name, which does not look beside NVRTC 13 itself. A library
  /// that is loaded already does answer to its name. Where they lie elsewhere, the loader is left to find
  /// them.
  void load_builtins() const {
    std::error_code ignored;
    const fs::path directory = fs::canonical(library.file_of("nvrtcVersion"), ignored).parent_path();
    ::dlopen((directory / fmt::format("libnvrtc-builtins.so.{}.{}", major_, minor_)).c_str(),
             RTLD_NOW | RTLD_LOCAL);
  }

  void check(nvrtcResult result) const {
    if (result != NVRTC_SUCCESS) fail(ErrorKind::device, "NVRTC failed: {}", nvrtcGetErrorString(result));
  }

  SharedLibrary library;
  MATMUX_IMPORT(nvrtcVersion);
  MATMUX_IMPORT(nvrtcGetNumSupportedArchs);
  MATMUX_IMPORT(nvrtcGetSupportedArchs);
  MATMUX_IMPORT(nvrtcGetErrorString);
  MATMUX_IMPORT(nvrtcCreateProgram);
  MATMUX_IMPORT(nvrtcDestroyProgram);
  MATMUX_IMPORT(nvrtcCompileProgram);
  MATMUX_IMPORT(nvrtcGetProgramLogSize);
  MATMUX_IMPORT(nvrtcGetProgramLog);
  MATMUX_IMPORT(nvrtcGetCUBINSize);
  MATMUX_IMPORT(nvrtcGetCUBIN);
  int major_ = 0;
  int minor_ = 0;
};

/// A driver loads the machine code of any NVRTC of its own major version, even a later one, or of an earlier
/// major version. NVIDIA calls this minor version compatibility. It does not hold for PTX, so none is loaded.
bool driver_loads_cuda_13() {
  try {
    return driver_version() >= 13000;
  } catch (const Error&) {
    return true;  // with no driver, the kernels are for another machine
  }
}

std::unique_ptr<Nvrtc> find_nvrtc(int architecture) {
  const bool may_be_13 = driver_loads_cuda_13();
  std::vector<std::string> files{"libnvrtc.so.12"};
  if (may_be_13) files.insert(files.begin(), "libnvrtc.so.13");
  std::vector<std::string> refusals;
  for (const std::string& file : toolkit_locations(files)) {
    try {
      return std::make_unique<Nvrtc>(SharedLibrary("NVRTC", {file}), architecture);
    } catch (const Error& error) {
      refusals.push_back(fmt::format("{}: {}", file, error.what()));
    }
  }
  fail(
      ErrorKind::device,
      "sm_{} needs an NVRTC that knows it, from {}.{} on{}. Run `pip install -U nvidia-cuda-nvrtc{}`, or set "
      "CUDA_HOME to such a toolkit ({})",
      architecture, kOldestNvrtc.first, kOldestNvrtc.second,
      may_be_13 ? "" : ", and before 13 since the driver is older than R580", may_be_13 ? "" : "-cu12",
      fmt::join(refusals, "; "));
}

}  // namespace

const jit::Compiler& nvrtc(int architecture) {
  const DelayForks delay;
  static std::mutex mutex;
  static auto& chosen =
      *new std::map<int, std::unique_ptr<Nvrtc>>;  // a static Context may outlive a static map
  const std::lock_guard lock(mutex);
  std::unique_ptr<Nvrtc>& compiler = chosen[architecture];
  if (!compiler) compiler = find_nvrtc(architecture);
  return *compiler;
}

std::string find_slowdowns(std::string_view log) {
  std::string found;
  for (const std::string_view line : split(log, '\n')) {
    const auto says = [&](std::string_view words) { return line.contains(words); };
    const bool uses_local_memory =
        says("bytes stack frame") && !says(" 0 bytes stack frame, 0 bytes spill stores");
    if (uses_local_memory || says("Potential Performance Loss")) found.append(trim(line)).push_back('\n');
  }
  return found;
}

}  // namespace matmux::cuda
