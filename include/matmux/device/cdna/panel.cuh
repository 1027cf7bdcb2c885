// An operand's share of a K step, on its way from global memory to LDS.
#pragma once

#include "matmux/device/cdna/geometry.hpp"
#include "matmux/device/common/hooks.hpp"
#include "matmux/device/simt/dialect.cuh"

namespace matmux::cdna {

using simt::uint4;

/// The lines (rows of a, or columns of b) that a tile takes: `count` from `first` on, and under swiglu as
/// many again from the up half. Positions past the edge repeat the last line, and their sums are never
/// stored.
template <int kLines, bool kGated>
struct Lines {
  static constexpr int size = kLines;

  i64 first;
  int count;
  i64 second_half = 0;

  MATMUX_DEVICE i64 operator[](int place) const {
    constexpr int run = kGated ? kLines / 2 : kLines;
    return first + min(place % run, count - 1) + place / run * second_half;
  }
};

/// Four OCP e4m3 as the FNUZ of half their values. Only -0 and the NaNs change their bits.
MATMUX_FN constexpr u32 halved_as_fnuz(u32 codes) {
  constexpr u32 signs = 0x80808080;
  const u32 magnitudes = codes & ~signs;
  const u32 is_nonzero = (magnitudes + 0x7f7f7f7f) & signs;
  const u32 is_nan = (magnitudes + 0x01010101) & signs;
  return (codes & is_nonzero) | is_nan | (magnitudes ^ (is_nan - (is_nan >> 7)));
}

/// An aligned operand is loaded into registers one K step ahead. Any other is gathered element by element
/// when it is written to LDS.
template <Operand kOperand, DType kStaged, class AnyLines, int kStepBytes>
class Panel {
  using In = Element<kOperand.type>;
  static constexpr bool kIsAligned = kOperand.layout == Layout::k_major;
  static constexpr bool kIsAlongK = kIsAligned || kOperand.layout == Layout::k_major_unaligned;
  static constexpr int kRun = kChunkBytes / size_of(kStaged);  // elements in a chunk
  static constexpr int kChunksALine = kStepBytes / kChunkBytes;
  static constexpr int kChunks = AnyLines::size * kChunksALine / simt::kThreads;  // of each thread
  static constexpr int kWords = kRun * sizeof(In) / 4;
  using Run = Vec<kWords, u32>;

 public:
  /// What a staged value must be multiplied by.
  static constexpr int factor = kOperand.type == DType::e4m3 && kStaged == DType::e4m3fnuz ? 2 : 1;

  MATMUX_DEVICE Panel(const Strided<const void>& source, const AnyLines& lines)
      : source_(source), lines_(lines) {}

  /// `depth` is what is left of K, if that is less than a step. The last chunk of a line is read whole: it is
  /// aligned, and so cannot cross into another page.
  MATMUX_DEVICE void fetch(i64 first_k, int depth) {
    if constexpr (kIsAligned) {
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        const int k = place(i).col * kRun;
        held_[i] = *reinterpret_cast<const Run*>(line(i) + (first_k + (k < depth ? k : 0)));
      }
    }
  }

  MATMUX_DEVICE void publish(u8* panel, i64 first_k, int depth) {
    if constexpr (kIsAligned) {
      if (depth < kChunksALine * kRun) {
#pragma unroll
        for (int i = 0; i < kChunks; ++i) held_[i] = clipped(held_[i], depth - place(i).col * kRun);
      }
#pragma unroll
      for (int i = 0; i < kChunks; ++i) store(panel, i, held_[i]);
    } else {
#pragma unroll 1
      for (int i = 0; i < kChunks; ++i) {
        const int k = place(i).col * kRun;
        Vec<kRun, In> run;
#pragma unroll
        for (int j = 0; j < kRun; ++j)
          run[j] = line(i)[(first_k + min(k + j, depth - 1)) * (kIsAlongK ? 1 : source_.col_stride)];
        store(panel, i, clipped(__builtin_bit_cast(Run, run), depth - k));
      }
    }
  }

 private:
  /// The line and the chunk. Neighbouring threads read along whichever axis is likely to be contiguous.
  static MATMUX_DEVICE Place place(int i) {
    constexpr int along = kIsAlongK ? kChunksALine : AnyLines::size;
    const int fast = simt::thread_index() % along;
    const int slow = simt::thread_index() / along + i * (simt::kThreads / along);
    return kIsAlongK ? Place{slow, fast} : Place{fast, slow};
  }

  MATMUX_DEVICE const In* line(int i) const { return source_.at<const In>(lines_[place(i).row], 0); }

  /// The chunk, with everything after its first `elements` set to zero.
  static MATMUX_DEVICE Run clipped(Run run, int elements) {
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const int bytes = elements * int(sizeof(In)) - 4 * word;
      run[word] &= bytes >= 4 ? ~0U : (1U << 8 * max(bytes, 0)) - 1;
    }
    return run;
  }

  static MATMUX_DEVICE void store(u8* panel, int i, const Run& run) {
    uint4 chunk;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      if constexpr (kWords == 2) {
        const u32 pair = run[word / 2] >> word % 2 * 16;
        chunk[word] = widened(u8(pair)) | widened(u8(pair >> 8)) << 16;
      } else {
        chunk[word] = factor == 2 ? halved_as_fnuz(run[word]) : run[word];
      }
    }
    *reinterpret_cast<uint4*>(panel + chunk_offset(AnyLines::size, place(i).row, place(i).col)) = chunk;
  }

  /// FP16 holds every FP8 value.
  static MATMUX_DEVICE u32 widened(u8 code) {
    return is_same_v<In, E5m2> ? code << 8 : __builtin_bit_cast(u16, _Float16(to_float(In{code})));
  }

  const Strided<const void>& source_;
  AnyLines lines_;
  Run held_[kChunks];
};

}  // namespace matmux::cdna
