#pragma once

#include "jit/compiler.hpp"
#include "matmux/plan.hpp"

namespace matmux::cuda {

/// The few lines that instantiate a config for a problem's types. Its entry's name tells it from all others.
jit::Source kernel_source(const Problem& problem, const Plan& plan, const Device& device);

}  // namespace matmux::cuda
