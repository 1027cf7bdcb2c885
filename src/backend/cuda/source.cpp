#include "backend/cuda/source.hpp"

#include "plan/sm100.hpp"
#include "support/fail.hpp"

namespace matmux::cuda {
namespace {

jit::ProductTemplate product_template(const Plan& plan) {
  const std::string store = fmt::format("Store({}), ", static_cast<int>(plan.schedule.store));
  switch (plan.config.family) {
    case Family::sm100_persistent: return {"sm100/persistent.cuh", "sm100::Persistent", store};
    case Family::sm90_skinny: return {"sm90/skinny.cuh", "sm90::Skinny"};
    case Family::sm90_persistent: return {"sm90/persistent.cuh", "sm90::Persistent", store};
    case Family::sm80_general: return {"sm80/general.cuh", "sm80::General"};
    default: fail(ErrorKind::argument, "{} is not a CUDA kernel", name_of(plan.config.family));
  }
}

}  // namespace

jit::Dialect dialect(const Device& device) {
  const bool has_own_family = device.architecture == 90 || sm100::runs_on(device);
  const std::string architecture =
      fmt::format("-arch=sm_{}{}", device.architecture, has_own_family ? "a" : "");
  return {"__global__ __launch_bounds__(Kernel::threads, Kernel::blocks_per_sm)",
          "__grid_constant__",
          {architecture, "-std=c++20", "--minimal", "--ptxas-options=-v"}};
}

jit::KernelSources kernel_sources(const Problem& problem, const Plan& plan, const Device& device) {
  jit::KernelSources sources = jit::kernel_sources(problem, plan, product_template(plan), dialect(device));
  if (sources.product) sources.product->uses_dynamic_shared_memory = true;
  return sources;
}

}  // namespace matmux::cuda
