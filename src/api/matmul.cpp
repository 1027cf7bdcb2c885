#include "api/state.hpp"
#include "matmux/rehearsal.hpp"
#include "plan/family.hpp"
#include "plan/groups.hpp"
#include "support/fail.hpp"

namespace matmux {
namespace {

/// The fused kernels that were compiled for this problem, once its operands are aligned, and for this device.
std::vector<Config> usable(const detail::FusedKernels& fused, Problem problem, Backend& backend) {
  problem.a.layout = problem.b.layout = Layout::k_major;
  std::vector<Config> configs;
  for (const detail::FusedKernel& kernel : fused.products) {
    const bool stores_so = kernel.store == store_of(kernel.config, problem);
    const bool has_the_types = kernel.loop == problem.mainloop() && kernel.takes(problem);
    if (stores_so && has_the_types && backend.can_run(fused, kernel)) configs.push_back(kernel.config);
  }
  return configs;
}

void check_lambdas(const detail::ErasedHooks& hooks, const Device& device) {
  if (device.platform == Platform::cpu && hooks.run_on_host == nullptr) {
    fail(ErrorKind::argument,
         "matmul: the hooks are __device__ lambdas, but the context's device is the CPU");
  }
  if (device.platform != Platform::cpu && hooks.kernels == nullptr) {
    fail(ErrorKind::argument,
         "matmul: on {}, hooks must be __device__ lambdas (see matmux/fused.cuh) or source text, but they "
         "are plain lambdas",
         device.name);
  }
}

}  // namespace

std::shared_ptr<const Launcher> detail::ContextState::launcher(const Problem& problem,
                                                               const detail::FusedKernels* fused) {
  if (is_empty(problem)) return nullptr;
  if (problem.hooks.are_compiled && fused == nullptr && backend->device().platform != Platform::cpu) {
    fail(ErrorKind::argument,
         "prepare: a problem with lambdas is prepared by its first call, which brings them");
  }
  return launchers.get({problem, fused}, [&] {
    const std::vector<Config> configs =
        fused != nullptr ? usable(*fused, problem, *backend) : std::vector<Config>{};
    return backend->prepare(problem, plan(problem, backend->device(), tuning, configs), fused);
  });
}

detail::ContextState& detail::state_of(const Context& context) { return *context.state_; }
Backend& detail::backend_of(const Context& context) { return *state_of(context).backend; }

void detail::matmul(const View& c, const ConstView& a, const ConstView& b, const Context& context,
                    const Options& options, const ErasedHooks* hooks) {
  if (hooks != nullptr) check_lambdas(*hooks, context.device());
  Problem problem = Problem::of(
      c, a, b, options, hooks != nullptr ? HookForms{hooks->has_map, hooks->has_sink, true} : HookForms{});
  // The fused kernels always promote, and fast_accum only permits less.
  if (hooks != nullptr) problem.fast_accum = false;
  if (Rehearsal::note(problem)) return;
  if (const auto launcher =
          state_of(context).launcher(problem, hooks != nullptr ? hooks->kernels : nullptr)) {
    (*launcher)({c, a, b, options, hooks});
  }
}

}  // namespace matmux
