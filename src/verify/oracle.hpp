// The float64 oracle that selftest, tune, bench and the tests hold results against. It shares no arithmetic
// with the kernels.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "matmux/problem.hpp"

namespace matmux::verify {

/// A byte that makes a NaN of every floating-point type but FNUZ, where it is the lowest number.
constexpr unsigned char kPoison = 0xff;

double element(const ConstView& host, std::int64_t row, std::int64_t col);
std::vector<double> row_of(const ConstView& host, std::int64_t row);

struct Expected {
  double value = 0;
  /// The sum of |a||b|, scaled as the value is. The error of the sum over K is a share of it.
  double magnitude = 0;
  /// Likewise for the FP32 operations after the sum.
  double terms = 0;

  [[nodiscard]] Expected times(double factor) const;
  [[nodiscard]] Expected plus(double term) const;
  [[nodiscard]] Expected clamped(double least, double greatest) const;
  /// `up` counts only under a gated activation.
  [[nodiscard]] Expected activated(Activation activation, const Expected& up) const;
};

Expected dot(const std::vector<double>& a, const std::vector<double>& b);

/// How far a result may lie from its Expected.
class Tolerance {
 public:
  /// `short_accumulator`: Hopper's tensor cores sum FP8 in about 14 bits. `truncates_tf32`: the device cuts
  /// its inputs to TF32, and does not round them.
  static Tolerance rounding(const Problem& problem, bool short_accumulator, bool truncates_tf32 = false);

  /// For values that every step holds exactly: only the last rounding, to nearest even, is allowed.
  static Tolerance exact(DType output);

  /// What is wrong with `found` at (row, col), if anything.
  [[nodiscard]] std::optional<std::string> judge(double found, const Expected& expected, std::int64_t row,
                                                 std::int64_t col) const;

 private:
  Tolerance(DType output, double accumulation) : output_(output), accumulation_(accumulation) {}

  DType output_;
  double accumulation_;
};

}  // namespace matmux::verify
