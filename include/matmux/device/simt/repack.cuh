// Copies an operand of any strides into aligned lines, for a product large enough to repay that.
#pragma once

#include "matmux/device/simt/overlap.cuh"
#include "matmux/device/simt/params.hpp"

namespace matmux::simt {

template <class Bits>
struct Repack {
  using Params = RepackParams;
  static constexpr int threads = kThreads;
  static constexpr int blocks_per_sm = 2;
  static constexpr int kLength = kRepackBytes / sizeof(Bits);
  static constexpr int kPerWord = 4 / sizeof(Bits);

  template <class Hooks>
  static MATMUX_DEVICE void run(const Params& p, const Hooks& /*none*/) {
    griddepcontrol_wait();
    const i64 across = ceil_div(p.length, kLength);
    for (i64 tile = blockIdx.x; tile < ceil_div(p.lines, kRepackLines) * across; tile += gridDim.x) {
      copy_tile(p, tile / across * kRepackLines, tile % across * kLength);
    }
  }

  static MATMUX_DEVICE void copy_tile(const Params& p, i64 first_line, i64 first_k) {
    // An odd number of words a line keeps both directions free of bank conflicts.
    __shared__ __align__(4) Bits tile[kRepackLines][kLength + kPerWord];
    const int lines = int(min<i64>(kRepackLines, p.lines - first_line));
    const int length = int(min<i64>(kLength, p.length - first_k));

    // Neighbouring threads read along whichever axis is contiguous.
    const bool along_k = p.from.col_stride == 1;
    const int line = along_k ? threadIdx.x / kLength : threadIdx.x % kRepackLines;
    const int k = along_k ? threadIdx.x % kLength : threadIdx.x / kRepackLines;
    const int line_step = along_k ? threads / kLength : 0;
    const int k_step = along_k ? 0 : threads / kRepackLines;
    const Bits* from = p.from.at<const Bits>(first_line + line, first_k + k);
    const i64 step = line_step * p.from.row_stride + k_step * p.from.col_stride;
#pragma unroll 16
    for (int i = 0; i < kRepackLines * kLength / threads; ++i) {
      const bool is_inside = line + i * line_step < lines && k + i * k_step < length;
      tile[line + i * line_step][k + i * k_step] = is_inside ? from[i * step] : Bits{};
    }
    __syncthreads();

    // Whole words: the lines of the copy are padded.
    constexpr int words = kRepackBytes / 4;
    const int word_k = threadIdx.x % words * kPerWord;
#pragma unroll 4
    for (int row = threadIdx.x / words; row < lines && word_k < length; row += threads / words) {
      *reinterpret_cast<u32*>(p.to.at<Bits>(first_line + row, first_k + word_k)) =
          reinterpret_cast<const u32&>(tile[row][word_k]);
    }
    __syncthreads();
  }
};

}  // namespace matmux::simt
