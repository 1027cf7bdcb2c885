#include "backend/cuda/nvrtc.hpp"

#include <nvrtc.h>

#include <memory>

#include "jit/program_text.hpp"
#include "support/shared_library.hpp"
#include "support/toolkit.hpp"

namespace matmux::cuda {
namespace {

class Nvrtc final : public jit::Compiler {
 public:
  explicit Nvrtc(const std::vector<std::string>& files) : library("NVRTC", toolkit_locations(files)) {
    check(nvrtcVersion(&major_, &minor_));
    if (major_ * 100 + minor_ < 1206)
      fail(ErrorKind::device, "NVRTC must be 12.6 or later, but it is {}.{}", major_, minor_);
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
    if (major_ * 100 + minor_ >= 1209) text.flags.push_back("--no-cache");
    const nvrtcResult result =
        nvrtcCompileProgram(program, static_cast<int>(text.flags.size()), text.flags.data());

    const std::string log = jit::output_of(program, nvrtcGetProgramLogSize, nvrtcGetProgramLog);
    if (result != NVRTC_SUCCESS) fail_to_compile(source, log);
    return {.binary = jit::output_of(program, nvrtcGetCUBINSize, nvrtcGetCUBIN),
            .slowdown = find_slowdowns(log)};
  }

 private:
  void check(nvrtcResult result) const {
    if (result != NVRTC_SUCCESS) fail(ErrorKind::device, "NVRTC failed: {}", nvrtcGetErrorString(result));
  }

  SharedLibrary library;
  MATMUX_IMPORT(nvrtcVersion);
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

}  // namespace

const jit::Compiler& nvrtc(int driver_version) {
  if (driver_version >= 13000) {
    static const Nvrtc newest({"libnvrtc.so.13", "libnvrtc.so.12"});
    return newest;
  }
  static const Nvrtc older({"libnvrtc.so.12"});
  return older;
}

std::string find_slowdowns(std::string_view log) {
  std::string found;
  for (const std::string_view line : split(log, '\n')) {
    const auto says = [&](std::string_view words) { return line.find(words) != std::string_view::npos; };
    const bool uses_local_memory =
        says("bytes stack frame") && !says(" 0 bytes stack frame, 0 bytes spill stores");
    if (uses_local_memory || says("Potential Performance Loss")) found.append(trim(line)).push_back('\n');
  }
  return found;
}

}  // namespace matmux::cuda
