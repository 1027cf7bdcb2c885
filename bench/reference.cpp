#include "bench/reference.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace matmux::bench {
namespace {

/// The distance between the type's numbers near `value`.
double spacing(DType type, double value) {
  const int precision = type == DType::f32 ? 24 : type == DType::f16 ? 11 : 8;
  const int least_exponent = type == DType::f16 ? -14 : -126;
  return std::ldexp(1.0, std::max(std::ilogb(value), least_exponent) + 1 - precision);
}

}  // namespace

double element(const ConstView& host, std::int64_t row, std::int64_t col) {
  return with_element_type(host.type, [&](auto zero) {
    return to_float(*static_cast<const decltype(zero)*>(host.address(row, col)));
  });
}

std::vector<double> row_of(const ConstView& host, std::int64_t row) {
  std::vector<double> values(host.cols);
  for (std::int64_t col = 0; col < host.cols; ++col) values[col] = element(host, row, col);
  return values;
}

Expected dot(const std::vector<double>& a, const std::vector<double>& b, double scale) {
  double value = 0;
  double magnitude = 0;
#pragma omp simd reduction(+ : value, magnitude)
  for (std::size_t k = 0; k < a.size(); ++k) {
    value += a[k] * b[k];
    magnitude += std::abs(a[k] * b[k]);
  }
  return {scale * value, std::abs(scale) * magnitude};
}

Tolerance Tolerance::rounding(DType output, std::int64_t k, bool short_accumulator) {
  return {output, short_accumulator ? 0x1p-10 : double(k + 4) * 0x1p-24};
}

Tolerance Tolerance::exact(DType output) { return {output, 0}; }

std::optional<std::string> Tolerance::judge(double found, const Expected& expected, std::int64_t row,
                                            std::int64_t col) const {
  const double drift = accumulation_ * expected.magnitude;
  const double step = spacing(output_, std::abs(expected.value) + drift);
  const bool is_exact = accumulation_ == 0;
  const double wanted = is_exact ? std::nearbyint(expected.value / step) * step : expected.value;
  const double allowed = is_exact ? 0 : drift + step / 2;
  if (std::abs(found - wanted) <= allowed) return std::nullopt;
  return fmt::format("c[{},{}] is {}, but should be {} within {:.3g}", row, col, found, wanted, allowed);
}

}  // namespace matmux::bench
