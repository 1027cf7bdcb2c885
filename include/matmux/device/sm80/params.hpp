#pragma once

#include "matmux/device/common/tiling.hpp"
#include "matmux/device/simt/params.hpp"

namespace matmux::sm80 {

using namespace simt;

/// Two stages of both operands, in whose place the sums go afterwards. Tiling::k counts bytes.
struct GeneralGeometry {
  Tiling tiling;

  /// Sixteen bytes of padding keep ldmatrix free of bank conflicts.
  [[nodiscard]] MATMUX_FN constexpr int pitch() const { return tiling.k + 16; }
  [[nodiscard]] MATMUX_FN constexpr int stage_bytes() const { return (tiling.m + tiling.n) * pitch(); }
  [[nodiscard]] MATMUX_FN constexpr int sum_pitch() const { return tiling.n + 8; }
  [[nodiscard]] MATMUX_FN constexpr int shared_bytes() const {
    return max(2 * stage_bytes(), tiling.m * sum_pitch() * 4);
  }

  /// FP8 is widened to FP16, which every card multiplies, and sums at full precision.
  static MATMUX_FN constexpr DType shared_type(DType input) { return is_fp8(input) ? DType::f16 : input; }
  [[nodiscard]] MATMUX_FN constexpr int depth(DType input) const {
    return tiling.k / size_of(shared_type(input));
  }
};

/// The lines of an operand that a tile takes. The first half of them starts at `first`, and the second half
/// `second_half` lines after it. Lines beyond a half's extent repeat its last, and feed only results that are
/// dropped.
struct PanelLines {
  i64 first, second_half, first_extent, second_extent;
  const int* gather = nullptr;  ///< See Group::rows.

  template <int kLines>
  [[nodiscard]] MATMUX_FN i64 at(int line) const {
    const i64 own =
        first + (line < kLines / 2 ? min<i64>(line, first_extent - 1)
                                   : second_half + min<i64>(line - kLines / 2, second_extent - 1));
    return gather != nullptr ? gather[own] : own;
  }
};

}  // namespace matmux::sm80
