#include <filesystem>

#include "backend/hip/compilers.hpp"
#include "backend/hip/runtime.hpp"
#include "jit/program_text.hpp"

namespace matmux::hip {
namespace {

class Hiprtc final : public jit::Compiler {
 public:
  explicit Hiprtc(const std::vector<std::string>& files) : library("hipRTC", rocm_libraries(files)) {}

  /// hiprtcVersion() gives one number for every release, but the library's file has the real one.
  [[nodiscard]] std::string identity() const override {
    std::error_code ignored;
    return fmt::format(
        "hipRTC ({})",
        std::filesystem::canonical(library.file_of("hiprtcCompileProgram"), ignored).filename().string());
  }

  [[nodiscard]] jit::Compiled compile(const jit::Source& source) const override {
    const jit::ProgramText text(source);
    void* program = nullptr;
    check(hiprtcCreateProgram(&program, source.text.c_str(), "matmux_kernel.hip",
                              static_cast<int>(text.header_names.size()), text.header_texts.data(),
                              text.header_names.data()));
    const std::unique_ptr<void*, decltype(hiprtcDestroyProgram)> owner(&program, hiprtcDestroyProgram);
    if (hiprtcCompileProgram(program, static_cast<int>(text.flags.size()), text.flags.data()) != 0)
      fail_to_compile(source, jit::output_of(program, hiprtcGetProgramLogSize, hiprtcGetProgramLog));
    const std::string binary = jit::output_of(program, hiprtcGetCodeSize, hiprtcGetCode);
    return {binary, find_slowdowns(binary)};
  }

 private:
  void check(int status) const {
    if (status != 0) fail(ErrorKind::device, "hipRTC failed: {}", hiprtcGetErrorString(status));
  }

  SharedLibrary library;
  MATMUX_IMPORT(hiprtcGetErrorString);
  MATMUX_IMPORT(hiprtcCreateProgram);
  MATMUX_IMPORT(hiprtcDestroyProgram);
  MATMUX_IMPORT(hiprtcCompileProgram);
  MATMUX_IMPORT(hiprtcGetProgramLogSize);
  MATMUX_IMPORT(hiprtcGetProgramLog);
  MATMUX_IMPORT(hiprtcGetCodeSize);
  MATMUX_IMPORT(hiprtcGetCode);
};

}  // namespace

const jit::Compiler& hiprtc(int architecture) {
  if (architecture == 950) {  // ROCm 6.3's crashes when it is asked for this chip
    static const Hiprtc newest({"libhiprtc.so.7"});
    return newest;
  }
  static const Hiprtc any({"libhiprtc.so.7", "libhiprtc.so.6"});
  return any;
}

}  // namespace matmux::hip
