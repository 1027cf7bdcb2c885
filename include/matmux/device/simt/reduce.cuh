// The second half of split-K: adds the planes of partial sums in order, and runs the epilogue.
#pragma once

#include "matmux/device/simt/overlap.cuh"
#include "matmux/device/simt/params.hpp"
#include "matmux/device/simt/rows.cuh"

namespace matmux::simt {

template <class Sum, class Ops>
struct Reduce {
  using Params = ReduceParams;
  static constexpr int threads = kThreads;
  static constexpr int blocks_per_sm = 1;

  struct PlaneSums {
    const Params& p;
    i64 m, n;

    template <int kWidth>
    MATMUX_DEVICE Vec<kWidth, Sum> read(int row, int col) const {
      const Sum* first = p.sums.at<const Sum>(m + row, n + col);
      auto sum = *reinterpret_cast<const Vec<kWidth, Sum>*>(first);
#pragma unroll 8
      for (int plane = 1; plane < p.planes.count; ++plane) {
        const auto next = *reinterpret_cast<const Vec<kWidth, Sum>*>(first + plane * p.planes.stride);
#pragma unroll
        for (int i = 0; i < kWidth; ++i) sum[i] += next[i];
      }
      return sum;
    }
  };

  template <class Hooks>
  static MATMUX_DEVICE void run(const Params& p, const Hooks& hooks) {
    griddepcontrol_wait();
    const Epilogue<Ops> epilogue(p.epilogue);
    const RowWriter<kReduceRows, kReduceCols, threads, 1, Epilogue<Ops>, Hooks> writer(epilogue, hooks,
                                                                                       threadIdx.x);
    const i64 width = i64{p.epilogue.n} * (epilogue.ops().interleaved ? 2 : 1);
    const i64 across = ceil_div(width, kReduceCols);
    for (i64 tile = blockIdx.x; tile < ceil_div(i64{p.epilogue.m}, kReduceRows) * across; tile += gridDim.x) {
      const i64 m = tile / across * kReduceRows;
      const i64 n = tile % across * kReduceCols;
      writer.write({m, n, int(min<i64>(kReduceRows, p.epilogue.m - m)), int(min<i64>(kReduceCols, width - n)),
                    p.epilogue.n},
                   PlaneSums{p, m, n});
    }
  }
};

}  // namespace matmux::simt
