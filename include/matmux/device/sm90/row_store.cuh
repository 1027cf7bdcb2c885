// The persistent kernel's Store::rows.
#pragma once

#include "matmux/device/simt/rows.cuh"
#include "matmux/device/sm90/consumer.cuh"

namespace matmux::sm90 {

/// Each warp turns its fragments into rows of c in a patch of shared memory, and writes those.
template <PersistentGeometry G, class AnyEpilogue, class Hooks>
class RowStore {
  using Sum = typename Consumer<Geometry{G}>::Sum;

 public:
  static constexpr int kSends = 0;

  MATMUX_DEVICE RowStore(const Params& params, const AnyEpilogue& epilogue, const Hooks& hooks,
                         u32 /*consumer*/)
      : p_(params), epilogue_(epilogue), hooks_(hooks) {}

  static MATMUX_DEVICE void set_up() {}

  MATMUX_DEVICE void begin(Index /*corner*/) const {}

  MATMUX_DEVICE bool fetches() const {
    const Steps steps = epilogue_.steps();
    return steps.has_residual || steps.token_scale || steps.channel_scale || steps.has_bias;
  }

  /// `corner` is that of the consumer's part of the tile.
  MATMUX_DEVICE void fetch(Index corner) const {
    const simt::Patch part(p_.epilogue, corner.row, corner.col, kSwap ? G.cols : kHeight,
                           kSwap ? kHeight : kOutCols);
    simt::prefetch_inputs(epilogue_, part, threadIdx.x % kWarpgroup, kWarpgroup);
    __syncwarp();
  }

  MATMUX_DEVICE void write(const Sum (&sums)[G.slabs][G.cols / 2], Index corner) const {
    const simt::RowWriter<kPatchRows, kPatchCols, 32, 1, AnyEpilogue, Hooks> writer(epilogue_, hooks_,
                                                                                    lane());
    Sum* shared = reinterpret_cast<Sum*>(shared_memory() + kRingBytes + threadIdx.x / 32 * kPatchBytes);
#pragma unroll 1
    for (int round = 0; round < 2 * G.slabs; ++round) {
#pragma unroll
      for (int known = 0; known < 2 * G.slabs; ++known) {
        if (round == known) lay_out(sums[known / 2], known % 2, shared);
      }
      __syncwarp();
      const int down = round / 2 * kSlabRows + threadIdx.x / 32 % 4 * 16;
      const int skipped = round % 2 * kPatchRows;
      const simt::Patch patch = kSwap ? simt::Patch(p_.epilogue, corner.row + skipped, corner.col + down,
                                                    lesser(int{kPatchRows}, G.cols - skipped), kPatchCols)
                                      : simt::Patch(p_.epilogue, corner.row + down + skipped, corner.col,
                                                    kPatchRows, kPatchCols, kPatchCols);
      writer.write(patch, simt::SharedSums<Sum, kPitch>{shared});
    }
  }

  MATMUX_DEVICE void send(int /*index*/) const {}
  MATMUX_DEVICE void finish() const {}

 private:
  static constexpr bool kSwap = G.tiling.swap;
  static constexpr int kHeight = G.slabs * kSlabRows;
  static constexpr int kOutCols = G.out_cols();
  static constexpr int kRingBytes = G.ring_bytes();
  static constexpr int kPatchRows = G.patch_rows();
  static constexpr int kPatchCols = kSwap ? 16 : kOutCols;
  static constexpr int kPatchBytes = G.patch_bytes();
  static constexpr int kPitch = G.patch_pitch();

  static MATMUX_DEVICE void lay_out(const Sum (&slab)[G.cols / 2], int half, Sum* shared) {
#pragma unroll
    for (int col = 0; col < G.cols; col += 8) {
      const Sum* four = &slab[col / 2];
      if constexpr (!kSwap) {
        *reinterpret_cast<Vec<2, Sum>*>(shared + lane() / 4 * kPitch + col +
                                        fragment_col()) = {{four[2 * half], four[2 * half + 1]}};
      } else if (col / kPatchRows == half) {
        Sum* to = shared + (col % kPatchRows + fragment_col()) * kPitch + lane() / 4;
#pragma unroll
        for (int i = 0; i < 4; ++i) to[i % 2 * kPitch + i / 2 * 8] = four[i];
      }
    }
  }

  const Params& p_;
  const AnyEpilogue& epilogue_;
  const Hooks& hooks_;
};

}  // namespace matmux::sm90
