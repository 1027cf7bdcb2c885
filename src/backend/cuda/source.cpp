#include "backend/cuda/source.hpp"

#include "plan/sm100.hpp"

namespace matmux::cuda {

jit::Dialect dialect(const Device& device) {
  const bool has_own_family = device.architecture == 90 || sm100::runs_on(device);
  const std::string architecture =
      fmt::format("-arch=sm_{}{}", device.architecture, has_own_family ? "a" : "");
  return {"__global__ __launch_bounds__(Kernel::threads, Kernel::blocks_per_sm)",
          "__grid_constant__",
          {architecture, "-std=c++20", "--minimal", "--ptxas-options=-v"}};
}

jit::KernelSources kernel_sources(const Problem& problem, const Plan& plan, const Device& device) {
  jit::KernelSources sources = jit::kernel_sources(problem, plan, dialect(device));
  if (sources.product) sources.product->uses_dynamic_shared_memory = true;
  return sources;
}

}  // namespace matmux::cuda
