// The last resort: any type, stride and alignment, multiplied in FP32 without tensor cores.
#pragma once

#include "matmux/device/common/tiling.hpp"
#include "matmux/device/sm80/params.hpp"
#include "matmux/device/sm80/store.cuh"

namespace matmux::sm80 {

/// One operand's share of a K step, on its way from global memory through registers to shared memory.
template <class In, int kRows, int kDepth>
class Panel {
 public:
  using Shared = float[kDepth][kRows + 4];

  MATMUX_DEVICE Panel(const Strided<const void>& source, i64 first_row, i64 rows, i64 k)
      : source_(source), first_row_(first_row), rows_(rows), k_(k) {}

  MATMUX_DEVICE void fetch(i64 first_k) {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const auto [row, depth] = place(i);
      const bool inside = first_row_ + row < rows_ && first_k + depth < k_;
      held_[i] = inside ? *source_.at<const In>(first_row_ + row, first_k + depth) : In{};
    }
  }

  MATMUX_DEVICE void publish(Shared& shared) const {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const auto [row, depth] = place(i);
      shared[depth][row] = to_float(held_[i]);
    }
  }

 private:
  static constexpr int kPerThread = kRows * kDepth / kGeneralThreads;

  struct Place {
    u32 row, depth;
  };

  /// Neighbouring threads read along whichever axis is contiguous.
  MATMUX_DEVICE Place place(int i) const {
    const u32 index = i * kGeneralThreads + threadIdx.x;
    return source_.col_stride == 1 ? Place{index / kDepth, index % kDepth}
                                   : Place{index % kRows, index / kRows};
  }

  const Strided<const void>& source_;
  i64 first_row_, rows_, k_;
  In held_[kPerThread];
};

template <Tiling T, class A, class B, class Out>
struct General {
  using Params = GeneralParams;
  using PanelA = Panel<A, T.m, T.k>;
  using PanelB = Panel<B, T.n, T.k>;
  static constexpr int threads = kGeneralThreads;
  static constexpr int kSide = 16;  // the threads form a square
  static constexpr int kRows = T.m / kSide;
  static constexpr int kCols = T.n / kSide;

  static MATMUX_DEVICE void run(const Params& p) {
    const i64 tiles_n = ceil_div(p.n, T.n);
    const i64 tiles = ceil_div(p.m, T.m) * tiles_n;
    for (i64 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      multiply_tile(p, tile / tiles_n * T.m, tile % tiles_n * T.n);
    }
  }

  static MATMUX_DEVICE void multiply_tile(const Params& p, i64 first_m, i64 first_n) {
    __shared__ __align__(16) typename PanelA::Shared shared_a;
    __shared__ __align__(16) typename PanelB::Shared shared_b;
    PanelA a(p.a, first_m, p.m, p.k);
    PanelB b(p.b, first_n, p.n, p.k);
    const u32 row = threadIdx.x / kSide * kRows;
    const u32 col = threadIdx.x % kSide * kCols;

    float sum[kRows][kCols] = {};
    a.fetch(0);
    b.fetch(0);
    for (i64 k = 0; k < p.k; k += T.k) {
      a.publish(shared_a);
      b.publish(shared_b);
      __syncthreads();
      a.fetch(k + T.k);
      b.fetch(k + T.k);
#pragma unroll 8
      for (int depth = 0; depth < T.k; ++depth) {
#pragma unroll
        for (int i = 0; i < kRows * kCols; ++i) {
          sum[i / kCols][i % kCols] += shared_a[depth][row + i / kCols] * shared_b[depth][col + i % kCols];
        }
      }
      __syncthreads();
    }

    const Epilogue epilogue(p.epilogue);
#pragma unroll
    for (int i = 0; i < kRows * kCols; ++i) {
      const i64 m = first_m + row + i / kCols;
      const i64 n = first_n + col + i % kCols;
      if (m < p.m && n < p.n) store(p.c.at<Out>(m, n), epilogue(sum[i / kCols][i % kCols]));
    }
  }
};

}  // namespace matmux::sm80
