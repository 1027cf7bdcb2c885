// A packed b's share of a K step, which is decoded on its way from global memory to shared memory.
#pragma once

#include "matmux/device/common/hooks.hpp"
#include "matmux/device/sm80/params.hpp"

namespace matmux::sm80 {

/// It has Panel's interface. A thread decodes whole words, each of which has pairs from all over 64 of K.
template <Packing P, DType kShared, int kLines, GeneralGeometry G>
class PackedPanel {
  using Shared = Element<kShared>;
  static constexpr int kDepth = G.depth(kShared);
  static constexpr int kPitch = G.pitch();
  static constexpr int kWords = kLines * kPairs / kThreads;
  static constexpr int kSteps = kDepth / 16;  ///< how many of a word's four pairs belong to one K step

 public:
  MATMUX_DEVICE PackedPanel(const PackedMatrix& source, const PanelLines& lines, int matrix)
      : source_(source), matrix_(matrix) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) rows_[i] = int(lines.at<kLines>(line_of(i)));
  }

  MATMUX_DEVICE void fetch(i64 first_k, i64 /*end_k*/) {
    constexpr Packing packing = P;
    const int first_step = int(first_k % kHalfDepth) / 16;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      float weights[8];
      source_.matrix(matrix_).decode(packing, rows_[i], first_k, threadIdx.x % kPairs, weights);
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        if (step / kSteps * kSteps == first_step || kSteps == 4)
          held_[i][step % kSteps] = rounded<Shared>(Vec<2>{{weights[2 * step], weights[2 * step + 1]}});
      }
    }
  }

  MATMUX_DEVICE void publish(u8* shared) const {
#pragma unroll
    for (int i = 0; i < kWords * kSteps; ++i) {
      auto* line = reinterpret_cast<Vec<2, Shared>*>(shared + line_of(i / kSteps) * kPitch);
      line[i % kSteps * kPairs + threadIdx.x % kPairs] = held_[i / kSteps][i % kSteps];
    }
  }

 private:
  static MATMUX_DEVICE int line_of(int word) { return (word * kThreads + threadIdx.x) / kPairs; }

  const PackedMatrix& source_;
  int matrix_;
  int rows_[kWords];
  Vec<2, Shared> held_[kWords][kSteps];
};

}  // namespace matmux::sm80
