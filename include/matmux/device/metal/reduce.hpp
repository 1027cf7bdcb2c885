// The second half of split-K: adds the planes of partial sums in order, and runs the epilogue.
#pragma once

#include "matmux/device/metal/epilogue.hpp"

namespace matmux::m5 {

struct Reduce {
  using Params = ReduceParams;

  template <class Hooks>
  static void run(constant Params& p, threadgroup float* /*memory*/, uint3 group, int lane) {
    constant EpilogueParams& out = p.epilogue;
    const i64 row = i64(group.y) * kReduceRows + lane / kReduceCols;
    const i64 col = i64(group.x) * kReduceCols + lane % kReduceCols;
    if (row < out.m && col < out.n)
      finish<Hooks>(out, row, col, total(p, row, col), out.is_gated ? total(p, row, out.n + col) : 0);
  }

 private:
  static float total(constant Params& p, i64 row, i64 col) {
    float sum = 0;
    for (i64 plane = 0; plane < p.count; ++plane)
      sum += *at<float>(p.planes, plane * p.epilogue.m + row, col);
    return sum;
  }
};

}  // namespace matmux::m5
