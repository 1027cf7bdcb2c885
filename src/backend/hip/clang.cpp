#include "backend/hip/compilers.hpp"
#include "backend/hip/runtime.hpp"
#include "jit/command.hpp"

namespace matmux::hip {
namespace {

/// gfx950 came with clang 20. A plain `clang++` is often older, so it is taken only if MATMUX_CLANG names it.
std::string find_clang() {
  const std::string chosen = environment("MATMUX_CLANG");
  std::vector<std::string> names = rocm_locations("bin", {"amdclang++"});
  for (int version = 30; version >= 20; --version) names.push_back(fmt::format("clang++-{}", version));
  if (std::optional<std::string> found = jit::find_program(chosen.empty() ? names : std::vector{chosen}))
    return std::move(*found);
  if (!chosen.empty()) fail(ErrorKind::device, "MATMUX_CLANG is '{}', which is no program", chosen);
  fail(ErrorKind::device, "there is no amdclang++, nor a clang++-20 or later; MATMUX_CLANG may name another");
}

class Clang final : public jit::Compiler {
 public:
  [[nodiscard]] std::string identity() const override { return std::string(kClangIdentity); }

  [[nodiscard]] jit::Compiled compile(const jit::Source& source) const override {
    std::vector<std::string> command = {
        program_,    "-xhip",     "--cuda-device-only",     "--no-gpu-bundle-output",
        "-nogpuinc", "-nogpulib", "-mcode-object-version=5"};
    command.append_range(source.flags);
    const jit::CommandResult result = jit::run_compiler(std::move(command), source.text);
    if (!result.binary) fail_to_compile(source, result.log);
    return {*result.binary, find_slowdowns(*result.binary)};
  }

 private:
  std::string program_ = find_clang();
};

}  // namespace

const jit::Compiler& clang() {
  static const Clang instance;
  return instance;
}

}  // namespace matmux::hip
