#pragma once

#include <memory>
#include <optional>

#include "bench/workload.hpp"

namespace matmux::bench {

/// The peer on NVIDIA cards, in the same accumulation mode as ours. It takes plain products, with per-tensor
/// scales. It runs on the first visible GPU.
class CublasLt {
 public:
  /// Throws if the library is missing.
  explicit CublasLt(const Context& context);

  [[nodiscard]] std::string version() const;

  /// The fastest, by measurement, of the algorithms that its heuristic proposes. Empty if it has none.
  [[nodiscard]] std::optional<Product> best_product(const Workload& workload) const;

 private:
  struct Session;
  std::shared_ptr<Session> session_;
};

}  // namespace matmux::bench
