// Blackwell's fast way of writing a tile: staged in shared memory, and stored by TMA.
#pragma once

#include "matmux/device/sm100/sums.cuh"
#include "matmux/device/sm90_sm100/epilogue_inputs.cuh"
#include "matmux/device/sm90_sm100/tma.cuh"

namespace matmux::sm100 {

/// Each thread runs the epilogue along its own lane, and each warp lays its results out in boxes, which TMA
/// writes. Scales, bias and residual are all fetched while the tensor cores still work on the tile; the
/// residual by TMA, into the boxes that its results will leave from.
template <Geometry G, class AnyEpilogue, class Hooks>
class StagedStore {
  using Subtile = typename Sums<G>::Subtile;
  using Column = typename AnyEpilogue::Column;
  static_assert(!Hooks::has_sink && G.halves == G.tile.halves);

 public:
  MATMUX_DEVICE StagedStore(const Params& params, const Block<G>& block, Sums<G>& sums,
                            const AnyEpilogue& epilogue, const Hooks& hooks)
      : p_(params),
        sums_(sums),
        epilogue_(epilogue),
        hooks_(hooks),
        boxes_(block.buffers() + sums.warp() * kBuffered * kBoxBytes),
        table_(reinterpret_cast<Column*>(block.table())),
        residual_barrier_{shared_address(&block.signals().residuals[sums.warp()])} {
    if (threadIdx.x == 0) prefetch_tensormap(p_.c_subtiles);
    __syncwarp();
  }

  MATMUX_DEVICE void write(const Tile& tile) {
    // If the block loaded fewer than 128 lines of b, the remaining TMEM lanes hold garbage.
    const bool has_results = !kSwap || sums_.first_row() < p_.box_n;
    if (kHasResidual && has_results) request_residual(tile);
    const Column own = inputs_of_line<kSwap>(epilogue_, tile, sums_.row());
    fill_table(tile);
    if (kHasResidual && has_results) {
      residual_barrier_.wait(residual_phase_);
      residual_phase_ ^= 1;
    }
    sums_.take(tile.steps(), [&](int turn, const Subtile& subtile) {
      if (has_results) write_box(tile, turn, subtile, own);
    });
  }

  MATMUX_DEVICE void finish() const {
    if (elect_one()) tma_store_wait();
    __syncwarp();
  }

 private:
  static constexpr bool kSwap = G.tile.tiling.swap;
  static constexpr bool kHasResidual = G.store == Store::staged_residual;
  static constexpr int kSubtileCols = G.subtile_cols();
  static constexpr int kOutCols = G.out_cols();
  static constexpr int kBuffered = G.buffered_boxes();
  static constexpr int kBoxBytes = G.box_bytes();
  static constexpr int kStoreThreads = 32 * G.store_warps();
  static constexpr u32 kOutSize = G.out_size();
  static constexpr u32 kPitch = (kSwap ? kWarpLanes : kSubtileCols) * kOutSize;

  /// A thread's neighbours along N that move together.
  static constexpr int kRun = kSwap ? 1 : 16 / kOutSize;

  /// A run as it lies in c.
  using Bits = conditional_t<!kSwap, Vec<4, u32>,
                             conditional_t<kOutSize == 1, u8, conditional_t<kOutSize == 2, u16, u32>>>;

  /// Converts a TMEM lane and column to a row and column of c.
  static MATMUX_DEVICE Index in_c(const Tile& tile, int row, int col) {
    return {tile.m + (kSwap ? col : row), tile.n + (kSwap ? row : col)};
  }

  MATMUX_DEVICE Index box_corner(const Tile& tile, int turn) const {
    return in_c(tile, sums_.first_row(), sums_.first_col(turn));
  }

  MATMUX_DEVICE u8* box(int turn) const { return boxes_ + u32(turn) % kBuffered * kBoxBytes; }

  /// Where this thread's column `col` lies in a box. TMA permutes the 16-byte chunks of each 128 bytes.
  static MATMUX_DEVICE Bits& at(u8* box, int col) {
    const u32 offset = kSwap ? col * kPitch + lane() * kOutSize : lane() * kPitch + col * kOutSize;
    return *reinterpret_cast<Bits*>(box + (offset ^ (offset / 128 % (kPitch / 16) * 16)));
  }

  MATMUX_DEVICE bool uses_table() const { return needs_column_table<kSwap>(epilogue_); }

  /// All threads need the scales and bias of the same columns, so they load them together into shared memory.
  MATMUX_DEVICE void fill_table(const Tile& tile) const {
    if (!uses_table()) return;
    bar_sync(1, kStoreThreads);  // the previous tile's table has been read
    for (int i = threadIdx.x; i < G.tile.cols; i += kStoreThreads)
      table_[i] = inputs_of_line<!kSwap>(epilogue_, tile, i % kOutCols, i / kOutCols);
    __syncwarp();
    bar_sync(1, kStoreThreads);
  }

  MATMUX_DEVICE void request_residual(const Tile& tile) const {
    if (elect_one()) {
      tma_store_wait();
      residual_barrier_.arrive_expect_tx(sums_.turns() * kBoxBytes);
      for (int turn = 0; turn < sums_.turns(); ++turn) {
        const Index corner = box_corner(tile, turn);
        tma_load(shared_address(box(turn)), p_.residual_subtiles, Corner2{int(corner.col), int(corner.row)},
                 residual_barrier_, l2_policy(false));
      }
    }
    __syncwarp();
  }

  MATMUX_DEVICE void write_box(const Tile& tile, int turn, const Subtile& subtile, Column own) const {
    const int first_col = sums_.first_col(turn);
    const auto linear = [&](int half, int i) {
      const Column col =
          uses_table() ? table_[half * kOutCols + first_col + i] : inputs_of_line<!kSwap>(epilogue_, tile, 0);
      return kSwap ? epilogue_.linear(subtile[half][i], col.scale, own)
                   : epilogue_.linear(subtile[half][i], own.scale, col);
    };
    Vec<kRun> y[kSubtileCols / kRun];
#pragma unroll
    for (int run = 0; run < kSubtileCols / kRun; ++run) {
      const Vec<kRun> residual = residual_at(box(turn), run * kRun);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const float active =
            epilogue_.activate(linear(0, run * kRun + i), linear(G.halves - 1, run * kRun + i));
        y[run][i] = epilogue_.finish(active, residual[i]);
      }
    }
    if constexpr (Hooks::has_map) map(y, tile, first_col);

    if (!kHasResidual && turn % kBuffered == 0) finish();
#pragma unroll
    for (int run = 0; run < kSubtileCols / kRun; ++run) at(box(turn), run * kRun) = bits_of(y[run]);
    fence_proxy_async();
    __syncwarp();
    if (elect_one()) {
      const Index corner = box_corner(tile, turn);
      tma_store(p_.c_subtiles, Corner2{int(corner.col), int(corner.row)}, shared_address(box(turn)));
      tma_store_commit();
    }
    __syncwarp();
  }

  MATMUX_DEVICE Vec<kRun> residual_at(u8* box, int col) const {
    Vec<kRun> wide{};
    if constexpr (kHasResidual) {
      const auto bits = __builtin_bit_cast(Vec<kRun, u16>, at(box, col));
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        wide[i] = epilogue_.ops().out == DType::bf16 ? to_float(Bf16{bits[i]}) : to_float(F16{bits[i]});
    }
    return wide;
  }

  MATMUX_DEVICE void map(Vec<kRun> (&y)[kSubtileCols / kRun], const Tile& tile, int first_col) const {
#pragma unroll
    for (int i = 0; i < kSubtileCols; ++i) {
      const Index place = in_c(tile, sums_.row(), first_col + i);
      float& value = y[i / kRun][i % kRun];
      if (place.row < tile.m_end && place.col < tile.n_end) value = hooks_.map(place, value);
    }
    __syncwarp();
  }

  /// Converts straight to packed words. Assembling them from rounded()'s bytes takes more instructions, and
  /// sometimes crashes ptxas 13.0.
  MATMUX_DEVICE Bits bits_of(const Vec<kRun>& y) const {
    const auto pair = [out = epilogue_.ops().out](float first, float second) {
      if (kOutSize == 1) return out == DType::e4m3 ? pack<E4m3>(first, second) : pack<E5m2>(first, second);
      return out == DType::f16 ? pack<F16>(first, second) : pack<Bf16>(first, second);
    };
    if constexpr (kOutSize == 4) {
      return __builtin_bit_cast(Bits, y);
    } else if constexpr (kSwap) {
      return pair(y[0], 0);
    } else {
      Bits words{};
#pragma unroll
      for (int i = 0; i < kRun; i += 2)
        words[i * kOutSize / 4] |= pair(y[i], y[i + 1]) << i * kOutSize % 4 * 8;
      return words;
    }
  }

  const Params& p_;
  Sums<G>& sums_;
  const AnyEpilogue& epilogue_;
  const Hooks& hooks_;
  u8* boxes_;
  Column* table_;
  Mbarrier residual_barrier_;
  u32 residual_phase_ = 0;
};

}  // namespace matmux::sm100
