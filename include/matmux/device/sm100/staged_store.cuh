// The staged stores.
#pragma once

#include "matmux/device/sm100/sums.cuh"

namespace matmux::sm100 {

/// Each thread runs the epilogue along its own lane, and each warp lays its results out in boxes, which TMA
/// writes. Scales, bias and residual are all fetched while the tensor cores still work on the tile; the
/// residual by TMA, into the boxes that its results will leave from.
template <Geometry G, class AnyEpilogue, class Hooks>
class StagedStore {
  using Piece = typename Sums<G>::Piece;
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
    if (threadIdx.x == 0) sm90::prefetch_descriptor(p_.c_pieces);
    __syncwarp();
  }

  MATMUX_DEVICE void write(const sm90::Work& work) {
    // The lanes beyond a narrow box of b hold nothing of this tile.
    const bool has_results = !kSwap || sums_.first_row() < p_.box_n;
    if (kHasResidual && has_results) request_residual(work);
    const Column own = line<kSwap>(work, sums_.row());
    fill_table(work);
    if (kHasResidual && has_results) {
      residual_barrier_.wait(residual_phase_);
      residual_phase_ ^= 1;
    }
    sums_.take(work.end - work.begin, [&](int turn, const Piece& piece) {
      if (has_results) write_box(work, turn, piece, own);
    });
  }

  MATMUX_DEVICE void finish() const {
    if (elect_one()) sm90::drain_tma_stores();
    __syncwarp();
  }

 private:
  static constexpr bool kSwap = G.tile.tiling.swap;
  static constexpr bool kHasResidual = G.store == Store::staged_residual;
  static constexpr int kPieceCols = G.piece_cols();
  static constexpr int kOutCols = G.out_cols();
  static constexpr int kBuffered = G.buffered_boxes();
  static constexpr int kBoxBytes = G.box_bytes();
  static constexpr int kStoreThreads = 32 * G.store_warps();
  static constexpr u32 kOutSize = G.out_size();
  static constexpr u32 kPitch = (kSwap ? kWarpLanes : kPieceCols) * kOutSize;

  /// A thread's neighbours along N that move together.
  static constexpr int kRun = kSwap ? 1 : 16 / kOutSize;

  /// A run as it lies in c.
  using Bits = Choose<!kSwap, Vec<4, u32>, Choose<kOutSize == 1, u8, Choose<kOutSize == 2, u16, u32>>>;

  /// From a place along tensor memory's axes to one in c.
  static MATMUX_DEVICE Index in_c(const sm90::Work& work, int row, int col) {
    return {work.m + (kSwap ? col : row), work.n + (kSwap ? row : col)};
  }

  MATMUX_DEVICE Index box_corner(const sm90::Work& work, int turn) const {
    return in_c(work, sums_.first_row(), sums_.first_col(turn));
  }

  MATMUX_DEVICE u8* box(int turn) const { return boxes_ + u32(turn) % kBuffered * kBoxBytes; }

  /// Where this thread's column `col` lies in a box. TMA permutes the 16-byte chunks of each 128 bytes.
  static MATMUX_DEVICE Bits& at(u8* box, int col) {
    const u32 offset = kSwap ? col * kPitch + lane() * kOutSize : lane() * kPitch + col * kOutSize;
    return *reinterpret_cast<Bits*>(box + (offset ^ (offset / 128 % (kPitch / 16) * 16)));
  }

  /// What a line of the tile contributes: a row of c its scale, a column its scale and bias.
  template <bool kIsColumnOfC>
  MATMUX_DEVICE Column line(const sm90::Work& work, int offset, int half = 0) const {
    if constexpr (!kIsColumnOfC) return {epilogue_.row_scale(lesser(work.m + offset, p_.epilogue.m - 1)), 0};
    return epilogue_.column(lesser(work.n + offset, p_.epilogue.n - 1) + half * p_.epilogue.n);
  }

  MATMUX_DEVICE bool uses_table() const {
    const Steps steps = epilogue_.steps();
    return AnyEpilogue::knowledge != Knowledge::all ||
           (kSwap ? steps.token_scale : steps.channel_scale || steps.has_bias);
  }

  /// Every thread needs the same columns, so they fetch them together.
  MATMUX_DEVICE void fill_table(const sm90::Work& work) const {
    if (!uses_table()) return;
    sm90::named_barrier(1, kStoreThreads);  // the last tile's has been read
    for (int i = threadIdx.x; i < G.tile.cols; i += kStoreThreads)
      table_[i] = line<!kSwap>(work, i % kOutCols, i / kOutCols);
    __syncwarp();
    sm90::named_barrier(1, kStoreThreads);
  }

  MATMUX_DEVICE void request_residual(const sm90::Work& work) const {
    if (elect_one()) {
      sm90::drain_tma_stores();
      residual_barrier_.arrive_expecting(sums_.turns() * kBoxBytes);
      for (int turn = 0; turn < sums_.turns(); ++turn) {
        const Index corner = box_corner(work, turn);
        sm90::tma_load(shared_address(box(turn)), p_.residual_pieces, corner.col, corner.row,
                       residual_barrier_, sm90::l2_policy(false));
      }
    }
    __syncwarp();
  }

  MATMUX_DEVICE void write_box(const sm90::Work& work, int turn, const Piece& piece, Column own) const {
    const int first_col = sums_.first_col(turn);
    const auto linear = [&](int half, int i) {
      const Column col = uses_table() ? table_[half * kOutCols + first_col + i] : line<!kSwap>(work, 0);
      return kSwap ? epilogue_.linear(piece[half][i], col.scale, own)
                   : epilogue_.linear(piece[half][i], own.scale, col);
    };
    Vec<kRun> y[kPieceCols / kRun];
#pragma unroll
    for (int run = 0; run < kPieceCols / kRun; ++run) {
      const Vec<kRun> residual = residual_at(box(turn), run * kRun);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const float active =
            epilogue_.activate(linear(0, run * kRun + i), linear(G.halves - 1, run * kRun + i));
        y[run][i] = epilogue_.finish(active, residual[i]);
      }
    }
    if constexpr (Hooks::has_map) map(y, work, first_col);

    if (!kHasResidual && turn % kBuffered == 0) finish();
#pragma unroll
    for (int run = 0; run < kPieceCols / kRun; ++run) at(box(turn), run * kRun) = bits_of(y[run]);
    sm90::publish_to_tma();
    __syncwarp();
    if (elect_one()) {
      const Index corner = box_corner(work, turn);
      sm90::tma_store(p_.c_pieces, corner.col, corner.row, shared_address(box(turn)));
      sm90::commit_tma_stores();
    }
    __syncwarp();
  }

  MATMUX_DEVICE Vec<kRun> residual_at(u8* box, int col) const {
    Vec<kRun> wide{};
    if constexpr (kHasResidual) {
      const auto bits = __builtin_bit_cast(Vec<kRun, u16>, at(box, col));
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        wide[i] = epilogue_.steps().out == DType::bf16 ? to_float(Bf16{bits[i]}) : to_float(F16{bits[i]});
    }
    return wide;
  }

  MATMUX_DEVICE void map(Vec<kRun> (&y)[kPieceCols / kRun], const sm90::Work& work, int first_col) const {
#pragma unroll
    for (int i = 0; i < kPieceCols; ++i) {
      const Index place = in_c(work, sums_.row(), first_col + i);
      float& value = y[i / kRun][i % kRun];
      if (place.row < p_.epilogue.m && place.col < p_.epilogue.n) value = hooks_.map(place, value);
    }
    __syncwarp();
  }

  /// In whole words. Going through rounded()'s bytes costs instructions, and crashes ptxas 13.0 at times.
  MATMUX_DEVICE Bits bits_of(const Vec<kRun>& y) const {
    const auto pair = [out = epilogue_.steps().out](float first, float second) {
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
