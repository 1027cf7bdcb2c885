#include "verify/oracle.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numbers>

namespace matmux::verify {
namespace {

struct NumberFormat {
  int precision;
  int least_exponent;
  double largest;
  bool saturates;
};

NumberFormat format_of(DType type) {
  switch (type) {
    case DType::e4m3: return {4, -6, 448, true};
    case DType::e5m2: return {3, -14, 57344, true};
    case DType::e4m3fnuz: return {4, -7, 240, true};
    case DType::e5m2fnuz: return {3, -15, 57344, true};
    case DType::bf16: return {8, -126, 0x1.fep127, false};
    case DType::f16: return {11, -14, 65504, false};
    case DType::f32: return {24, -126, 0x1.fffffep127, false};
    default: return {32, 31, 0x1p31, false};
  }
}

double silu(double x) { return x / (1 + std::exp(-x)); }

Expected product(const Expected& gate, const Expected& up) {
  const double largest_up = std::abs(up.value) + 0x1p-8 * up.magnitude;
  return {gate.value * up.value, gate.magnitude * largest_up + std::abs(gate.value) * up.magnitude,
          gate.terms * largest_up + std::abs(gate.value) * up.terms};
}

}  // namespace

double element(const ConstView& host, std::int64_t row, std::int64_t col) {
  const void* address = host.address(row, col);
  if (host.type == DType::i32) return *static_cast<const int*>(address);
  return with_element_type(host.type,
                           [&](auto zero) { return to_float(*static_cast<const decltype(zero)*>(address)); });
}

std::vector<double> row_of(const ConstView& host, std::int64_t row) {
  std::vector<double> values(host.cols);
  for (std::int64_t col = 0; col < host.cols; ++col) values[col] = element(host, row, col);
  return values;
}

Expected Expected::times(double factor) const {
  return {value * factor, magnitude * std::abs(factor), terms * std::abs(factor)};
}
Expected Expected::plus(double term) const { return {value + term, magnitude, terms + std::abs(term)}; }

Expected Expected::clamped(double least, double greatest) const {
  return {std::clamp(value, least, greatest), magnitude, terms};
}

Expected Expected::activated(Activation activation, const Expected& up) const {
  constexpr double steepest = 1.13;  // of all the activations
  const auto of = [&](double y) { return Expected{y, steepest * magnitude, steepest * terms}; };
  const auto gelu = [&] { return of(value / 2 * (1 + std::erf(value / std::numbers::sqrt2))); };
  const auto gelu_tanh = [&] {
    return of(value / 2 *
              (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (value + 0.044715 * value * value * value))));
  };
  switch (activation) {
    case Activation::none: break;
    case Activation::relu: return of(std::max(value, 0.0));
    case Activation::gelu: return gelu();
    case Activation::gelu_tanh: return gelu_tanh();
    case Activation::silu: return of(silu(value));
    case Activation::swiglu: return product(of(silu(value)), up);
    case Activation::geglu: return product(gelu(), up);
    case Activation::geglu_tanh: return product(gelu_tanh(), up);
    case Activation::swiglu_oai: return product(of(silu(1.702 * value) / 1.702), up.plus(1));
  }
  return *this;
}

Expected dot(const std::vector<double>& a, const std::vector<double>& b) {
  double value = 0;
  double magnitude = 0;
#pragma omp simd reduction(+ : value, magnitude)
  for (std::size_t k = 0; k < a.size(); ++k) {
    value += a[k] * b[k];
    magnitude += std::abs(a[k] * b[k]);
  }
  return {value, magnitude, std::abs(value)};
}

Tolerance Tolerance::rounding(const Problem& p, bool short_accumulator, bool truncates_tf32) {
  if (p.ops.out == DType::i32) return exact(DType::i32);
  const Mainloop loop = p.mainloop();
  double accumulation = double(loop.sums_integers() ? 1 : p.k + 4) * 0x1p-23;
  if (loop.tf32) accumulation += truncates_tf32 ? 0x1p-9 : 0x1p-10;
  if (short_accumulator && is_fp8(p.a.type))
    accumulation = 0x1p-10 * double(loop.fast_accum ? ceil_div(p.k, 128) : 1);
  // Only an INT4 weight can have more bits than the type that it is decoded to.
  if (p.b.packing.format == Format::int4 && p.b.type != DType::f32)
    accumulation += p.b.type == DType::bf16 ? 0x1p-8 : 0x1p-11;
  if (loop.decodes_b() && p.b.block_scaled && p.a.type == DType::bf16)
    accumulation += 0x1p-8;  // and so can a scaled one
  return {p.ops.out, accumulation};
}

Tolerance Tolerance::exact(DType output) { return {output, 0}; }

std::optional<std::string> Tolerance::judge(double found, const Expected& expected, std::int64_t row,
                                            std::int64_t col) const {
  const NumberFormat format = format_of(output_);
  const bool is_exact = accumulation_ == 0;
  const double drift = is_exact ? 0 : accumulation_ * expected.magnitude + 0x1p-20 * expected.terms;
  const double farthest = std::abs(expected.value) + drift;
  const double step =
      std::ldexp(1.0, std::max(std::ilogb(farthest), format.least_exponent) + 1 - format.precision);
  double wanted = is_exact ? std::nearbyint(expected.value / step) * step : expected.value;
  if (format.saturates) wanted = std::clamp(wanted, -format.largest, format.largest);
  const double allowed = is_exact ? 0 : drift + step / 2;
  const bool overflowed_rightly =
      !format.saturates && farthest > format.largest && found == std::copysign(INFINITY, wanted);
  if (std::abs(found - wanted) <= allowed || overflowed_rightly) return std::nullopt;
  return fmt::format("c[{},{}] is {}, but should be {} within {:.3g}", row, col, found, wanted, allowed);
}

}  // namespace matmux::verify
