// The few lines that instantiate a kernel template for a call.
#pragma once

#include <optional>

#include "jit/compiler.hpp"
#include "matmux/device/common/quantize.hpp"
#include "matmux/plan.hpp"

namespace matmux::cuda {

/// Each is absent where the plan has no such pass, or where the caller's compiler made it, with the lambdas.
struct KernelSources {
  std::optional<jit::Source> repack, product, reducer;
};

KernelSources kernel_sources(const Problem& problem, const Plan& plan, const Device& device);

/// In the order of their launches.
std::vector<jit::Source> quantize_sources(const Quantization& form, const Device& device);

}  // namespace matmux::cuda
