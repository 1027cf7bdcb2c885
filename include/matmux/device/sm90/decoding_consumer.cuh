// The main loop of both Hopper kernels, for a b that is packed, or narrower than a.
#pragma once

#include "matmux/device/sm90/decoders.cuh"
#include "matmux/device/sm90/warp_roles.cuh"

namespace matmux::sm90 {

/// A warpgroup that decodes its rows of b in registers, and gives those to wgmma as its A operand.
///
/// The loop is software-pipelined by chunks of four wgmma steps. While one chunk is multiplied, the next is
/// decoded into a second set of registers. The loads for the chunk after that are issued before the next
/// wgmma, because a load from shared memory that follows a wgmma waits for it.
///
/// Under FP8, a chunk is a whole unit. It is accumulated apart, and then promoted to FP32 with its rows'
/// scales.
template <Geometry G>
class DecodingConsumer {
  using Stages = Pipeline<G.stage()>;

 public:
  static constexpr int kValues = G.cols / 2;  ///< of an MMA tile, in each thread
  using Sum = float;
  using Sums = Sum[G.mma_tiles][kValues];

  MATMUX_DEVICE DecodingConsumer(const Params& params, const Stages& pipeline, u32 warpgroup)
      : p_(params),
        pipeline_(pipeline),
        decoder_(params.packed),
        slice_(warpgroup % kSlices),
        first_row_(warpgroup / kSlices * kRowsApart),
        stage_bytes_(pipeline.stage_bytes()),
        cols_(descriptor_address(pipeline.cols(slice_ * kChunksPerUnit))) {
#pragma unroll
    for (int mma_tile = 0; mma_tile < G.mma_tiles; ++mma_tile) {
      // A warp beyond the loaded lines decodes the first ones again, and its results are dropped.
      const int line = first_line(mma_tile) < pipeline.loaded_rows() ? first_line(mma_tile) : 0;
      units_[mma_tile] = pipeline.units(slice_) + line / kUnitRows * kUnitBytes;
    }
  }

  MATMUX_DEVICE u32 first_row() const { return first_row_; }

  MATMUX_DEVICE void start(Sums& sums, const Tile& tile) {
#pragma unroll
    for (int i = 0; i < G.mma_tiles * kValues; ++i) sums[i / kValues][i % kValues] = 0;
    const int lines = pipeline_.loaded_rows();
#pragma unroll
    for (int mma_tile = 0; mma_tile < G.mma_tiles; ++mma_tile) {
      const int line = first_line(mma_tile);
      const int in_half = G.halves > 1 && line >= lines / 2 ? line - lines / 2 : line;
      has_lines_[mma_tile] = line < lines && tile.n + in_half < tile.n_end;
    }
    matrix_ = tile.group.b;
    units_left_ = p_.packed.depth - tile.k_begin * kUnitsPerStage - int(slice_);
  }

  MATMUX_DEVICE void multiply(Sums& sums, int steps) {
    if (steps == 0) return;
    Partial partial{};
    Fragments fragments[2];
    Stages previous = pipeline_;
    pipeline_.wait_until_full();
    load(0);
#pragma unroll 1
    for (bool is_first = true; steps > 0; is_first = false) {
      const Stages stage = pipeline_;
      const u32 cols = cols_;
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        const Chunk chunk(i);
        decoder_.decode(chunk.in_unit, fragments[i % 2]);
        const Vec<2> scales = row_scales();
        if (i + 1 < kChunks) {
          load(i + 1);
        } else {
          advance();
          if (--steps > 0) {
            pipeline_.wait_until_full();
            load(0);
          }
        }
        const u32 block =
            cols + (chunk.unit * kSlices * kChunksPerUnit + chunk.in_unit) * G.cols * kBlockBytes / 16;
        if constexpr (G.promotes) {
          promote(sums[Chunk(i + kChunks - 1).mma_tile], partial);
          partial.scales = scales;
          issue(partial.values, fragments[i % 2], block, false);
        } else {
          issue(sums[chunk.mma_tile], fragments[i % 2], block, true);
          wgmma_wait<1>();
        }
        // Either way, the chunk before this one has now completed.
        if (i == 0 && !is_first) WarpRoles<G>::release(previous);
      }
      previous = stage;
    }
    if constexpr (G.promotes) {
      promote(sums[G.mma_tiles - 1], partial);
    } else {
#pragma unroll
      for (auto& mma_tile : sums) wgmma_wait<0>(mma_tile);
    }
    WarpRoles<G>::release(previous);
  }

 private:
  static constexpr int kSlices = G.tiling.slices;
  static constexpr int kRowsApart = G.consumer_row_stride();
  static constexpr int kMmaTilesApart = G.mma_tile_stride();
  static constexpr int kUnitsPerStage = G.k_units();
  static constexpr int kUnitBytes = G.unit_bytes();
  static constexpr int kChunksPerUnit = size_of(G.loop.a.type);
  static constexpr int kChunks = G.chunks();
  static_assert(kChunks % 2 == 0, "the two sets of fragments must alternate across stages too");

  /// The `i`th chunk that this warpgroup takes of a stage.
  struct Chunk {
    int in_unit, mma_tile, unit;

    MATMUX_DEVICE constexpr explicit Chunk(int i)
        : in_unit(i % kChunksPerUnit),
          mma_tile(i / kChunksPerUnit % G.mma_tiles),
          unit(i / kChunksPerUnit / G.mma_tiles) {}
  };

  struct Partial {
    float values[G.promotes ? kValues : 1];
    Vec<2> scales;
  };

  MATMUX_DEVICE int first_line(int mma_tile) const {
    return first_row_ + mma_tile * kMmaTilesApart + threadIdx.x / 32 % 4 * kUnitRows;
  }

  /// The loop is bound by issue slots at small M, so it carries its addresses along.
  MATMUX_DEVICE void advance() {
    const int distance = pipeline_.advance() * stage_bytes_;
    cols_ += distance >> 4;
#pragma unroll
    for (u32& unit : units_) unit += distance;
    units_left_ -= kUnitsPerStage;
  }

  MATMUX_DEVICE void load(int i) {
    const Chunk chunk(i);
    const u32 unit = units_[chunk.mma_tile] + chunk.unit * kSlices * pipeline_.unit_stride();
    decoder_.load(
        {static_cast<const u8*>(__cvta_shared_to_generic(unit)),
         has_lines_[chunk.mma_tile] && chunk.unit * kSlices < units_left_, block_scales(chunk), matrix_},
        chunk.in_unit);
  }

  MATMUX_DEVICE Vec<2> block_scales(const Chunk& chunk) const {
    if constexpr (!G.loop.b.block_scaled) return {};
    constexpr u32 granule = G.scale_granule();
    const float* of_b = pipeline_.scales((chunk.unit * kSlices + slice_) * kChunksPerUnit) + G.tiling.m;
    const u32 line = first_line(chunk.mma_tile);
    return {{of_b[line / granule], of_b[(line + 8) / granule]}};
  }

  MATMUX_DEVICE Vec<2> row_scales() const {
    if constexpr (G.promotes) return decoder_.row_scales();
    return {};
  }

  static MATMUX_DEVICE void issue(float (&d)[kValues], const Fragments& fragments, u32 cols, bool adds_to_d) {
    const u64 descriptor = operand_descriptor<Layout::k_major>(cols, 0);
    wgmma_fence();
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      wgmma<RegisterInstruction<G.loop.a>>(d, fragments[part], descriptor + part * kWgmmaBytes / 16,
                                           adds_to_d || part != 0);
    }
    wgmma_commit();
  }

  /// Waits for the chunk that is running. Before the first chunk, `partial` is zero.
  static MATMUX_DEVICE void promote(float (&sum)[kValues], Partial& partial) {
    wgmma_wait<0>(partial.values);
#pragma unroll
    for (int i = 0; i < kValues; ++i) sum[i] += partial.values[i] * partial.scales[i / 2 % 2];
  }

  const Params& p_;
  Stages pipeline_;
  DecoderOf<G.loop> decoder_;
  u32 slice_, first_row_;
  int stage_bytes_;
  // In the current stage: the descriptor address of a, and the address of this warp's first unit in each MMA
  // tile.
  u32 cols_, units_[G.mma_tiles];
  bool has_lines_[G.mma_tiles];
  int matrix_;
  int units_left_;  ///< along K, from this warpgroup's first in the current stage
};

}  // namespace matmux::sm90
