// The persistent kernel's general way of writing a tile (Store::rows), for any type, layout and hook.
#pragma once

#include "matmux/device/simt/rows.cuh"
#include "matmux/device/sm90/consumer.cuh"

namespace matmux::sm90 {

/// Each warp turns its fragments into rows of c in a region of shared memory, and writes those.
template <PersistentGeometry G, class AnyEpilogue, class Hooks>
class RowStore {
  using Sum = Element<G.loop.sum_type()>;

 public:
  static constexpr int kSends = 0;

  MATMUX_DEVICE RowStore(const Params& /*params*/, const AnyEpilogue& epilogue, const Hooks& hooks,
                         u32 /*consumer*/)
      : epilogue_(epilogue), hooks_(hooks) {}

  static MATMUX_DEVICE void init() {}

  MATMUX_DEVICE void begin(const Tile& /*part*/) const {}

  MATMUX_DEVICE bool fetches() const {
    const EpilogueOps ops = epilogue_.ops();
    return ops.has_residual || ops.token_scale || ops.channel_scale || ops.has_bias;
  }

  /// `part` starts at the consumer's own corner of the tile.
  MATMUX_DEVICE void fetch(const Tile& part) const {
    const simt::Region region = part.region(kSwap ? G.cols : kHeight, kSwap ? kHeight : kOutCols);
    simt::prefetch_inputs(epilogue_, region, threadIdx.x % kWarpgroup, kWarpgroup);
    __syncwarp();
  }

  MATMUX_DEVICE void write(const Sum (&sums)[G.mma_tiles][G.cols / 2], const Tile& part) const {
    const simt::RowWriter<kRegionRows, kRegionCols, 32, 1, AnyEpilogue, Hooks> writer(epilogue_, hooks_,
                                                                                      lane());
    Sum* shared = reinterpret_cast<Sum*>(shared_memory() + kPipelineBytes + threadIdx.x / 32 * kRegionBytes);
#pragma unroll 1
    for (int round = 0; round < 2 * G.mma_tiles; ++round) {
#pragma unroll
      for (int known = 0; known < 2 * G.mma_tiles; ++known) {
        if (round == known) lay_out(sums[known / 2], known % 2, shared);
      }
      __syncwarp();
      const int down = round / 2 * kMmaRows + threadIdx.x / 32 % 4 * 16;
      const int skipped = round % 2 * kRegionRows;
      const simt::Region region =
          kSwap ? part.from(skipped, down).region(min(int{kRegionRows}, G.cols - skipped), kRegionCols)
                : part.from(down + skipped, 0).region(kRegionRows, kRegionCols, kRegionCols);
      writer.write(region, simt::SharedSums<Sum, kPitch>{shared});
    }
  }

  MATMUX_DEVICE void send(int /*index*/) const {}
  MATMUX_DEVICE void send_all() const {}
  MATMUX_DEVICE void finish() const {}

 private:
  static constexpr bool kSwap = G.tiling.swap;
  static constexpr int kHeight = G.mma_tiles * kMmaRows;
  static constexpr int kOutCols = G.out_cols();
  static constexpr int kPipelineBytes = G.pipeline_bytes();
  static constexpr int kRegionRows = G.region_rows();
  static constexpr int kRegionCols = kSwap ? 16 : kOutCols;
  static constexpr int kRegionBytes = G.region_bytes();
  static constexpr int kPitch = G.region_pitch();

  static MATMUX_DEVICE void lay_out(const Sum (&mma_tile)[G.cols / 2], int half, Sum* shared) {
#pragma unroll
    for (int col = 0; col < G.cols; col += 8) {
      const Sum* four = &mma_tile[col / 2];
      if constexpr (!kSwap) {
        *reinterpret_cast<Vec<2, Sum>*>(shared + lane() / 4 * kPitch + col +
                                        fragment_col()) = {{four[2 * half], four[2 * half + 1]}};
      } else if (col / kRegionRows == half) {
        Sum* to = shared + (col % kRegionRows + fragment_col()) * kPitch + lane() / 4;
#pragma unroll
        for (int i = 0; i < 4; ++i) to[i % 2 * kPitch + i / 2 * 8] = four[i];
      }
    }
  }

  const AnyEpilogue& epilogue_;
  const Hooks& hooks_;
};

}  // namespace matmux::sm90
