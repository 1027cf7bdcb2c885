#pragma once

#include "api/launchers.hpp"
#include "comm/route.hpp"

namespace matmux {

struct Communicator::State {
  State(Context of, const Engine& engine, const CommunicatorOptions& chosen);

  /// Throws if the route has failed.
  void check(std::string_view operation) const;

  /// With `beside_reduction`, the product is planned for only those SMs that a concurrent reduction leaves
  /// free.
  std::shared_ptr<const Launcher> launcher(const Problem& problem, bool beside_reduction);

  Context context;
  int rank, size;
  CommunicatorOptions options;
  Path path = Path::host;
  std::vector<std::string> passed_over;
  std::unique_ptr<comm::Route> route;
  Launchers beside_reductions;
};

}  // namespace matmux
