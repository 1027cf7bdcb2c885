#pragma once

#include "jit/compiler.hpp"

namespace matmux::cuda {

/// The first NVRTC that knows the architecture (90 for sm_90), and whose output this machine's driver loads.
/// It needs neither a GPU nor a driver. Throws, saying why each that was found will not do, if there is none.
const jit::Compiler& nvrtc(int architecture = 90);

/// The lines of a ptxas log that report spilled registers or serialised wgmma.
std::string find_slowdowns(std::string_view log);

}  // namespace matmux::cuda
