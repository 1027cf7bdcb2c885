// How a plan's kernels are compiled for an AMD GPU.
#pragma once

#include <fmt/format.h>

#include "jit/instantiate.hpp"

namespace matmux::hip {

inline jit::Dialect dialect(const Device& device) {
  return {"__attribute__((global, amdgpu_flat_work_group_size(1, Kernel::threads)))",
          "",
          {fmt::format("--offload-arch=gfx{}", device.architecture), "-std=c++20", "-O3"}};
}

inline jit::KernelSources kernel_sources(const Problem& problem, const Plan& plan, const Device& device) {
  return jit::kernel_sources(problem, plan, dialect(device));
}

}  // namespace matmux::hip
