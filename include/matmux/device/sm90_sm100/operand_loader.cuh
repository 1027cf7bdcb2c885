// The TMA requests that bring one operand's part of a tile into the pipeline.
#pragma once

#include "matmux/device/sm90_sm100/geometry.hpp"
#include "matmux/device/sm90_sm100/tma.cuh"

namespace matmux::sm90_sm100 {

/// The kSharers blocks of a cluster that need the same lines each load a slice of them, and multicast it to
/// all. A slice is one TMA box, or for an MN-major operand a box for every kChunkLines lines.
template <Layout kLayout, int kLines, int kSharers, Grouping kGrouping>
class OperandLoader {
 public:
  /// The tile has `lines` lines from `first` on, of which those before `extent` exist. `index` says which of
  /// the sharers this block is.
  MATMUX_DEVICE OperandLoader(const OperandMaps& maps, int matrix, int first, int lines, int extent,
                              u32 index)
      : matrix_(matrix),
        offset_(index * (lines / kSharers)),
        first_(first + offset_),
        own_lines_(min(lines / kSharers, extent - first_)),
        map_(kIsMnMajor || own_lines_ == lines / kSharers ? &maps.whole : &maps.edge),
        arriving_lines_(round_up(max(min(lines, extent - first), 0), kIsMnMajor ? kChunkLines : 1)) {}

  /// What one request brings, from all sharers together.
  MATMUX_DEVICE int arriving_bytes(int /*k*/) const { return arriving_lines_ * kBlockBytes; }

  /// Loads the K block at `k`, from `skip` lines further on in the operand.
  MATMUX_DEVICE void request(u32 tile, int k, int skip, Mbarrier full, u16 sharers, u64 policy) const {
    for_each_box(k, skip, [&](int line, Corner at) {
      const u32 to = tile + (offset_ + line) * kBlockBytes;
      if constexpr (kSharers > 1) {
        tma_multicast(to, *map_, at, full, sharers, policy);
      } else {
        tma_load(to, *map_, at, full, policy);
      }
    });
  }

  MATMUX_DEVICE void prefetch(int k, int skip, u64 policy) const {
    for_each_box(k, skip, [&](int, Corner at) { tma_prefetch(*map_, at, policy); });
  }

 private:
  using Corner = decltype(corner<kGrouping>(0, 0, 0));
  static constexpr bool kIsMnMajor = kLayout == Layout::mn_major;

  template <class Visit>
  MATMUX_DEVICE void for_each_box(int k, int skip, const Visit& visit) const {
#pragma unroll
    for (int line = 0; line < (kIsMnMajor ? kLines / kSharers : 1); line += kChunkLines) {
      if (line >= own_lines_) break;
      const int from = first_ + skip + line;
      visit(line, corner<kGrouping>(kIsMnMajor ? from : k, kIsMnMajor ? k : from, matrix_));
    }
  }

  int matrix_, offset_, first_, own_lines_;
  const TensorMap* map_;
  int arriving_lines_;
};

/// The same for a packed b. A tile's units at one K are contiguous, so a slice is one bulk copy.
///
/// Stages may reach beyond K, where a is zero, and any finite weights will do. So the last units repeat, and
/// where those lack their second half, it keeps stale codes, which are finite under the scales of a real
/// header.
template <int kUnitBytes, int kSharers>
class PackedLoader {
 public:
  MATMUX_DEVICE PackedLoader(const PackedMatrix& b, int matrix, int first, int lines, int extent, u32 index)
      : b_(b),
        data_(b.data + matrix * b.batch_stride),
        arriving_units_(ceil_div(max(min(lines, extent - first), 0), kUnitRows)),
        offset_(index * (lines / kSharers / kUnitRows)),
        own_units_(min(lines / kSharers / kUnitRows, arriving_units_ - offset_)),
        first_(first / kUnitRows + offset_) {}

  MATMUX_DEVICE int arriving_bytes(int k) const { return arriving_units_ * unit_bytes(k); }

  MATMUX_DEVICE void request(u32 tile, int k, int skip, Mbarrier full, u16 sharers, u64 policy) const {
    const auto copy = [&](int first, int bytes) {
      const u32 to = tile + (offset_ + first) * kUnitBytes;
      if constexpr (kSharers > 1) {
        bulk_multicast(to, at(k, skip) + first * bytes, bytes, full, sharers, policy);
      } else {
        bulk_load(to, at(k, skip) + first * bytes, bytes, full, policy);
      }
    };
    if (unit_bytes(k) == kUnitBytes) {
      if (own_units_ > 0) copy(0, own_units_ * kUnitBytes);
    } else {
#pragma unroll 1
      for (int unit = 0; unit < own_units_; ++unit) copy(unit, b_.last_unit_bytes);
    }
  }

  MATMUX_DEVICE void prefetch(int k, int skip, u64 policy) const {
    if (own_units_ > 0) bulk_prefetch(at(k, skip), own_units_ * unit_bytes(k), policy);
  }

 private:
  MATMUX_DEVICE int unit_bytes(u32 k) const {
    return int(k / kUnitDepth) < b_.depth - 1 ? kUnitBytes : b_.last_unit_bytes;
  }

  MATMUX_DEVICE const u8* at(u32 k, u32 skip) const {
    return data_ + min(int(k / kUnitDepth), b_.depth - 1) * b_.depth_stride +
           i64{first_ + int(skip / kUnitRows)} * unit_bytes(k);
  }

  const PackedMatrix& b_;
  const u8* data_;
  int arriving_units_, offset_, own_units_, first_;
};

}  // namespace matmux::sm90_sm100
