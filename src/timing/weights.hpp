#pragma once

#include <span>
#include <vector>

#include "matmux/matmux.hpp"

namespace matmux::timing {

class OperandPool;

/// Whether a plain b is stored (K,N), and not (N,K).
inline bool is_k_by_n(const Problem& p) {
  return p.b.layout == Layout::mn_major || p.b.layout == Layout::strided;
}

/// How many times `bytes` must be read, each time from other memory, before L2 has lost the first.
std::int64_t rotation_for(double bytes);

/// A row of a matrix on the device.
std::vector<double> fetch_row(const Context& context, const ConstView& on_device, std::int64_t row);

/// Random b's that cannot be cut from a pool as it is: packed ones, those of another type than a, and stacks.
class Weights {
 public:
  /// Drawing and packing every matrix of a large stack would take minutes, so a few are repeated.
  static constexpr std::int64_t kDistinct = 3;

  /// Makes `copies` of a stack of `matrices`, each of them a b for `product`.
  Weights(OperandPool& pool, const Problem& product, std::int64_t matrices, std::int64_t copies);

  /// As matmul() takes it.
  [[nodiscard]] ConstView copy(std::int64_t index) const;

  /// The values of some columns of one matrix.
  [[nodiscard]] std::vector<std::vector<double>> columns(std::int64_t matrix,
                                                         std::span<const std::int64_t> which) const;

 private:
  Context context_;
  std::int64_t copies_, pitch_ = 0;
  Buffer memory_;
  ConstView first_;
};

}  // namespace matmux::timing
