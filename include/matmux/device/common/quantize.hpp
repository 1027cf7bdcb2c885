// The arithmetic of quantisation, written once for every back end.
#pragma once

#include "matmux/device/common/kernel_spec.hpp"
#include "matmux/device/common/strided.hpp"

namespace matmux {

/// What shares a scale: the whole tensor, a row, or 128 elements of a row.
enum class Granularity : u8 { tensor, token, group };

/// What a quantising kernel is compiled for.
struct Quantization {
  DType in = DType::bf16;
  DType out = DType::e4m3;  ///< a wider type takes the values themselves, with no scale
  Granularity granularity = Granularity::token;
  bool is_static = false;
  bool normalizes = false;
  DType norm_weight = DType::f32;
  bool adds_residual = false;
  DType residual = DType::f32;
  bool is_aligned = true;  ///< every row may be accessed eight elements at a time
  bool scatters = false;   ///< For moe(): the result has a row for each pair, in sorted order.

  [[nodiscard]] MATMUX_FN constexpr bool has_scales() const { return size_of(out) == 1; }

  /// An unaligned residual needs more registers than each of 1024 threads can have.
  [[nodiscard]] MATMUX_FN constexpr int most_threads() const {
    return adds_residual && !is_aligned ? 512 : 1024;
  }

  constexpr bool operator==(const Quantization&) const = default;
};

/// The first bytes of each line of a matrix. Addresses and the count are multiples of 16.
struct Prefetch {
  const char* data = nullptr;
  i64 pitch = 0;
  int lines = 0;
  int bytes = 0;
};

struct QuantizeParams {
  Strided<const void> x, norm_weight, residual;
  Strided<void> q, scale, sum;
  i64 m, k;
  float epsilon;
  Prefetch prefetch{};
  // Where it scatters. See RouteParams.
  const int* places = nullptr;
  u32 top_k = 1;
};

/// The largest magnitude so far. FP8 keeps a NaN in its own element, so there it is passed over. INT8 cannot,
/// so there it wins, and shows in the scale.
MATMUX_FN float raise_peak(float peak, float value, DType out) {
  const u32 magnitude = detail::bits_of(value) & ~(1U << 31);
  if (is_fp8(out) && magnitude > detail::kFloatInfinity) return peak;
  return detail::float_of(max(detail::bits_of(peak), magnitude));
}

/// Never below the least normal number, so that zeros stay zeros.
MATMUX_FN float scale_for(float peak, DType out) {
  const float largest = out == DType::e4m3 ? 448 : out == DType::e4m3fnuz ? 240 : is_fp8(out) ? 57344 : 127;
  const float scale = peak / largest;
  return raise_peak(detail::power_of_two(-126), scale, DType::i8);
}

MATMUX_FN float inverse_rms(float sum_of_squares, i64 count, float epsilon) {
#ifdef __CUDA_ARCH__
  return 1 / sqrtf(sum_of_squares / float(count) + epsilon);
#else
  return 1 / __builtin_sqrtf(sum_of_squares / float(count) + epsilon);
#endif
}

}  // namespace matmux
