// An operand's share of a K step, on its way from global memory through registers to shared memory.
#pragma once

#include "matmux/device/common/hooks.hpp"
#include "matmux/device/sm80/params.hpp"

namespace matmux::sm80 {

/// kLines lines of kOperand, laid out along K in the type kShared. What lies beyond K is zero.
template <Operand kOperand, DType kShared, int kLines, GeneralGeometry G>
class Panel {
  using In = Element<kOperand.type>;
  using Shared = Element<kShared>;
  static constexpr int kDepth = G.depth(kShared);
  static constexpr int kPitch = G.pitch();
  // A thread moves runs of neighbours along K: 16 bytes of shared memory where it may, else one element.
  static constexpr int kRun = kOperand.layout == Layout::k_major ? 16 / sizeof(Shared) : 1;
  static constexpr int kRunsPerLine = kDepth / kRun;
  static constexpr int kRuns = ceil_div(kLines * kRunsPerLine, kThreads);
  static constexpr bool kAlongK =
      kOperand.layout == Layout::k_major || kOperand.layout == Layout::k_major_unaligned;

 public:
  MATMUX_DEVICE Panel(const Strided<const void>& source, const PanelLines& lines, int matrix)
      : source_(source) {
#pragma unroll
    for (int i = 0; i < kPointers; ++i)
      lines_[i] = source.at<const In>(lines.at<kLines>(place(i).line), 0, matrix);
  }

  MATMUX_DEVICE void fetch(i64 first_k, i64 end_k) {
    const int depth = int(min<i64>(kDepth, end_k - first_k));
    const i64 step = kAlongK ? 1 : source_.col_stride;
    if (depth == kDepth) {
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        held_[i] = *reinterpret_cast<const Run*>(lines_[i % kPointers] + (first_k + place(i).k) * step);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        Vec<kRun, In> run;
#pragma unroll
        for (int j = 0; j < kRun; ++j) {
          const int k = place(i).k + j;
          run[j] = k < depth ? lines_[i % kPointers][(first_k + k) * step] : In{};
        }
        held_[i] = __builtin_bit_cast(Run, run);
      }
    }
  }

  MATMUX_DEVICE void publish(u8* shared) const {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      if (kLines * kRunsPerLine < kThreads && place(i).line >= kLines) break;
      u8* to = shared + place(i).line * kPitch + place(i).k * sizeof(Shared);
      if constexpr (is_same_v<In, Shared>) {
        *reinterpret_cast<Run*>(to) = held_[i];
      } else if constexpr (kShared != DType::f16 || !is_fp8(kOperand.type)) {
        const auto narrow = __builtin_bit_cast(Vec<kRun, In>, held_[i]);
        Vec<kRun> wide;
#pragma unroll
        for (int j = 0; j < kRun; ++j) wide[j] = to_float(narrow[j]);
        *reinterpret_cast<Vec<kRun, Shared>*>(to) = rounded<Shared>(wide);
      } else if constexpr (kRun == 1) {
        *reinterpret_cast<u16*>(to) = u16(widen_pair<In>(held_[i]));
      } else {
        const uint2 bytes = held_[i];
        *reinterpret_cast<uint4*>(to) = {widen_pair<In>(bytes.x), widen_pair<In>(bytes.x >> 16),
                                         widen_pair<In>(bytes.y), widen_pair<In>(bytes.y >> 16)};
      }
    }
  }

 private:
  static constexpr int kRunBytes = kRun * sizeof(In);
  using Run = conditional_t<
      kRunBytes == 16, uint4,
      conditional_t<kRunBytes == 8, uint2,
                    conditional_t<kRunBytes == 4, u32, conditional_t<kRunBytes == 2, u16, u8>>>>;
  static constexpr int kPointers = kAlongK ? kRuns : 1;

  struct Place {
    int line, k;
  };

  /// Neighbouring threads read along whichever axis is likely to be contiguous.
  static MATMUX_DEVICE Place place(int i) {
    if constexpr (kAlongK)
      return {int(threadIdx.x / kRunsPerLine) + i * (kThreads / kRunsPerLine),
              int(threadIdx.x % kRunsPerLine) * kRun};
    return {int(threadIdx.x % kLines), int(threadIdx.x / kLines) * kRuns + i};
  }

  const Strided<const void>& source_;
  const In* lines_[kPointers];
  Run held_[kRuns];
};

}  // namespace matmux::sm80
