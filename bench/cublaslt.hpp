#pragma once

#include <optional>

#include "bench/workload.hpp"

namespace matmux::bench {

/// Something to be timed against.
struct Peer {
  std::string name = "no peer";
  /// Empty if it cannot serve the workload.
  std::function<std::optional<Product>(const Workload&)> product = [](const Workload&) {
    return std::nullopt;
  };
  bool is_vendor = false;
};

/// The peer on NVIDIA cards, in the same accumulation mode as ours, with the fastest by measurement of the
/// algorithms that its heuristic proposes. It takes plain products, with per-tensor scales, and runs on the
/// first visible GPU. Throws if the library is missing.
Peer cublaslt(const Context& context);

}  // namespace matmux::bench
