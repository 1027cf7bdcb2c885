// The two compilers for AMD kernels, hipRTC and clang. Neither needs a GPU.
#pragma once

#include <string_view>

#include "jit/compiler.hpp"

namespace matmux::hip {

/// Throws if there is none that knows the architecture, such as 942.
const jit::Compiler& hiprtc(int architecture);

/// A clang and lld with the AMDGPU target, and nothing of ROCm. Throws if there is none.
const jit::Compiler& clang();

/// The compiler's name in the cache key, for any clang. It leaves out the version, so that a machine with
/// hipRTC and no clang can still look up the kernels that `precompile` made elsewhere.
constexpr std::string_view kClangIdentity = "clang";

/// hipRTC, or else clang.
const jit::Compiler& compiler_for(int architecture);

/// What a code object's metadata says of spilled vector registers and of scratch memory.
std::string find_slowdowns(std::string_view code_object);

}  // namespace matmux::hip
