// How NVRTC is to compile a plan's kernels.
#pragma once

#include "jit/instantiate.hpp"

namespace matmux::cuda {

jit::Dialect dialect(const Device& device);

jit::KernelSources kernel_sources(const Problem& problem, const Plan& plan, const Device& device);

}  // namespace matmux::cuda
