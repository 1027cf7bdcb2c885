#pragma once

#include "matmux/device/common/epilogue.hpp"
#include "matmux/device/common/tiling.hpp"

namespace matmux::sm80 {

constexpr int kThreads = 256;

/// Two stages of both operands, in whose place the sums go afterwards. Tiling::k counts bytes.
struct GeneralGeometry {
  Tiling tiling;

  /// Sixteen bytes of padding keep ldmatrix free of bank conflicts.
  [[nodiscard]] MATMUX_FN constexpr int pitch() const { return tiling.k + 16; }
  [[nodiscard]] MATMUX_FN constexpr int stage_bytes() const { return (tiling.m + tiling.n) * pitch(); }
  [[nodiscard]] MATMUX_FN constexpr int sum_pitch() const { return tiling.n + 8; }
  [[nodiscard]] MATMUX_FN constexpr int shared_bytes() const {
    return greater(2 * stage_bytes(), tiling.m * sum_pitch() * 4);
  }

  /// FP8 is widened to FP16, which every card multiplies, and sums at full precision.
  static MATMUX_FN constexpr DType shared_type(DType input) { return is_fp8(input) ? DType::f16 : input; }
  [[nodiscard]] MATMUX_FN constexpr int depth(DType input) const {
    return tiling.k / size_of(shared_type(input));
  }
};

/// Where K is split across blocks that do not share a cluster, each split fills a plane of partial sums.
struct Planes {
  int count;
  i64 depth;   ///< of K, in each but the last
  i64 stride;  ///< in elements
};

struct GeneralParams {
  Strided<const void> a;  ///< (M,K)
  Strided<const void> b;  ///< (N,K)
  BlockScales scales;
  EpilogueParams epilogue;
  Planes planes;
  i64 k;
};

constexpr int kReduceRows = 8;
constexpr int kReduceCols = 128;

struct ReduceParams {
  Strided<const void> sums;  ///< the first plane
  Planes planes;
  EpilogueParams epilogue;
};

constexpr int kRepackLines = 64;
constexpr int kRepackBytes = 256;

struct RepackParams {
  Strided<const void> from;
  Strided<void> to;
  i64 lines, length;
};

}  // namespace matmux::sm80
