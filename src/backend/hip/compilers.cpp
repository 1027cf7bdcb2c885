#include "backend/hip/compilers.hpp"

#include "support/fail.hpp"

namespace matmux::hip {

const jit::Compiler& compiler_for(int architecture) {
  try {
    return hiprtc(architecture);
  } catch (const Error& no_hiprtc) {
    try {
      return clang();
    } catch (const Error& no_clang) {
      fail(ErrorKind::device, "{}, and {}", no_hiprtc.what(), no_clang.what());
    }
  }
}

/// The metadata is MessagePack, in which a key's value follows it, and zero is a zero byte.
std::string find_slowdowns(std::string_view code_object) {
  std::string found;
  for (const std::string_view key : {".vgpr_spill_count", ".private_segment_fixed_size"}) {
    const std::size_t at = code_object.find(key);
    if (at != std::string_view::npos && !code_object.substr(at + key.size()).starts_with('\0'))
      found += fmt::format("{} is not zero\n", key);
  }
  return found;
}

}  // namespace matmux::hip
