#pragma once

#include "jit/compiler.hpp"

namespace matmux::cuda {

/// NVRTC, which needs no GPU. With the driver's version (as 13000), it is one whose output that driver loads.
/// Throws if there is none.
const jit::Compiler& nvrtc(int driver_version = 13000);

/// The lines of a ptxas log that report spilled registers or serialised wgmma.
std::string find_slowdowns(std::string_view log);

}  // namespace matmux::cuda
