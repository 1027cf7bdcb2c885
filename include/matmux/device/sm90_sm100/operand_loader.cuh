// The TMA requests that bring one operand's part of a tile into the pipeline.
#pragma once

#include "matmux/device/sm90_sm100/geometry.hpp"
#include "matmux/device/sm90_sm100/tma.cuh"

namespace matmux::sm90_sm100 {

/// The kSharers blocks of a cluster that need the same lines each load a slice of them, and multicast it to
/// all. A slice is one TMA box, or for an MN-major operand a box for every kChunkLines lines.
template <Layout kLayout, int kLines, int kSharers>
class OperandLoader {
 public:
  /// The tile has `lines` lines from `first` on, of which those before `extent` exist. `index` says which of
  /// the sharers this block is.
  MATMUX_DEVICE OperandLoader(const OperandMaps& maps, int first, int lines, int extent, u32 index)
      : offset_(index * (lines / kSharers)),
        first_(first + offset_),
        own_lines_(min(lines / kSharers, extent - first_)),
        map_(kIsMnMajor || own_lines_ == lines / kSharers ? &maps.whole : &maps.edge),
        arriving_lines_(round_up(max(min(lines, extent - first), 0), kIsMnMajor ? kChunkLines : 1)) {}

  /// From all sharers together.
  MATMUX_DEVICE int arriving_lines() const { return arriving_lines_; }

  /// Loads the K block at `k`, from `skip` lines further on in the operand.
  MATMUX_DEVICE void request(u32 tile, int k, int skip, Mbarrier full, u16 sharers, u64 policy) const {
    for_each_box(k, skip, [&](int line, int inner, int outer) {
      const u32 to = tile + (offset_ + line) * kBlockBytes;
      if constexpr (kSharers > 1) {
        tma_multicast(to, *map_, inner, outer, full, sharers, policy);
      } else {
        tma_load(to, *map_, inner, outer, full, policy);
      }
    });
  }

  MATMUX_DEVICE void prefetch(int k, int skip, u64 policy) const {
    for_each_box(k, skip, [&](int, int inner, int outer) { tma_prefetch(*map_, inner, outer, policy); });
  }

 private:
  static constexpr bool kIsMnMajor = kLayout == Layout::mn_major;

  template <class Visit>
  MATMUX_DEVICE void for_each_box(int k, int skip, const Visit& visit) const {
#pragma unroll
    for (int line = 0; line < (kIsMnMajor ? kLines / kSharers : 1); line += kChunkLines) {
      if (line >= own_lines_) break;
      const int from = first_ + skip + line;
      visit(line, kIsMnMajor ? from : k, kIsMnMajor ? k : from);
    }
  }

  int offset_, first_, own_lines_;
  const TensorMap* map_;
  int arriving_lines_;
};

}  // namespace matmux::sm90_sm100
