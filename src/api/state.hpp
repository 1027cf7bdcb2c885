#pragma once

#include "api/launchers.hpp"
#include "jit/cache.hpp"

namespace matmux {

struct Context::State {
  explicit State(const ContextOptions& options);

  /// Null where there is no work.
  std::shared_ptr<const Launcher> launcher(const Problem& problem, const detail::FusedKernels* fused);

  TuningTable tuning;
  jit::Cache cache;
  std::vector<std::string> passed_over;
  std::shared_ptr<Backend> backend;
  Launchers launchers;
};

}  // namespace matmux
