// Which lane of a wave holds which element of a warp-level product. The same on every chip.
#pragma once

#include "matmux/device/common/base.hpp"

namespace matmux::cdna {

constexpr int kLanes = 64;

struct Place {
  int row, col;
};

/// A is kM x kK, B is kK x kN, and C is kM x kN. See WarpGemm.
template <int kM, int kN, int kK, bool kTransposeC, bool kSwizzleA, int kAccesses>
struct LaneLayout {
  /// So many lanes share a row of A, or a column of B, each with its own part of K.
  static constexpr int groups = kLanes / max(kM, kN);
  static constexpr int operand_size = kK / groups;
  static constexpr int sum_size = kM * kN / kLanes;

  static MATMUX_FN constexpr Place a_place(int lane, int element) {
    return {row_of_a(lane % kM), k_of(lane, element)};
  }

  static MATMUX_FN constexpr Place b_place(int lane, int element) { return {k_of(lane, element), lane % kN}; }

  /// An instruction gives a lane one line of its second operand, and runs of four lines of its first.
  static MATMUX_FN constexpr Place c_place(int lane, int element) {
    constexpr int width = kTransposeC ? kM : kN;
    const int first = (element / 4 * (kLanes / width) + lane / width) * 4 + element % 4;
    const int second = lane % width;
    return kTransposeC ? Place{second, first} : Place{row_of_a(first), second};
  }

 private:
  static MATMUX_FN constexpr int k_of(int lane, int element) {
    constexpr int run = operand_size / kAccesses;
    return (element / run * groups + lane / (kLanes / groups)) * run + element % run;
  }

  /// SwizzleA exchanges bits 2 and 3.
  static MATMUX_FN constexpr int row_of_a(int line) {
    return kSwizzleA ? (line & ~12) | (line & 4) << 1 | (line & 8) >> 1 : line;
  }
};

}  // namespace matmux::cdna
