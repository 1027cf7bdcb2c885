#pragma once

#include "api/launchers.hpp"
#include "jit/cache.hpp"

namespace matmux {

/// All the launches of a batch that moe() takes in one piece. A product with no work has none.
struct MoeLauncher {
  MoePlan plan;
  Launcher gate_up, down;
  RoutingPasses passes;
};

struct detail::ContextState {
  explicit ContextState(const ContextOptions& options);

  /// Null where there is no work.
  std::shared_ptr<const Launcher> launcher(const Problem& problem, const detail::FusedKernels* fused);

  TuningTable tuning;
  jit::Cache cache;
  std::vector<std::string> passed_over;
  std::shared_ptr<Backend> backend;
  Launchers launchers;
  Memo<MoeProblem, MoeLauncher> moe_launchers;
};

}  // namespace matmux
