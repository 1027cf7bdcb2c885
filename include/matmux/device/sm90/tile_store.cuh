// The two ways in which a consumer of the persistent kernel writes its slabs to c.
#pragma once

#include "matmux/device/sm80/store.cuh"
#include "matmux/device/sm90/consumer.cuh"
#include "matmux/device/sm90/tma.cuh"

namespace matmux::sm90 {

/// Element by element from registers: any type, stride and alignment.
template <PersistentGeometry G, class Out>
class DirectStore {
 public:
  MATMUX_DEVICE DirectStore(const Params& params, u32 /*consumer*/) : p_(params) {}

  /// (row, col) is the corner of the consumer's first slab, along wgmma's axes.
  MATMUX_DEVICE void write(const float (&sums)[G.slabs][G.cols / 2], const Epilogue& epilogue, int row,
                           int col) const {
    const Strided<void> c = kSwap ? Strided<void>{p_.c.data, p_.c.col_stride, p_.c.row_stride} : p_.c;
    const int rows_left = (kSwap ? p_.n : p_.m) - row - int(fragment_row());
    const int cols_left = (kSwap ? p_.m : p_.n) - col - int(fragment_col());
#pragma unroll
    for (int half = 0; half < 2 * G.slabs; ++half) {
      const int down = half / 2 * kSlabRows + half % 2 * 8;
      if (down >= rows_left) continue;
      Out* to = c.at<Out>(row + fragment_row() + down, col + fragment_col());
#pragma unroll
      for (int across = 0; across < G.cols; across += 8, to += 8 * c.col_stride) {
        const float* pair = &sums[half / 2][across / 2 + half % 2 * 2];
        if (across < cols_left) sm80::store(to, epilogue(pair[0]));
        if (across + 1 < cols_left) sm80::store(to + c.col_stride, epilogue(pair[1]));
      }
    }
  }

  MATMUX_DEVICE void finish() const {}

 private:
  static constexpr bool kSwap = G.tiling.swap;
  const Params& p_;
};

/// Through shared memory, from where TMA writes c while the next tile is multiplied. 16-bit types only.
template <PersistentGeometry G, class Out>
class StagedStore {
 public:
  MATMUX_DEVICE StagedStore(const Params& params, u32 consumer)
      : p_(params),
        buffer_(shared_address(shared_memory()) + kRingBytes + consumer * kBuffered * kPieceBytes),
        barrier_(1 + consumer) {
    if (is_leader()) prefetch_descriptor(p_.c_pieces);
  }

  MATMUX_DEVICE void write(const float (&sums)[G.slabs][G.cols / 2], const Epilogue& epilogue, int row,
                           int col) const {
#pragma unroll
    for (int first = 0; first < kPieces; first += kBuffered) {
      const int count = lesser(int{kBuffered}, kPieces - first);
      finish();
      named_barrier(barrier_, kWarpgroup);
#pragma unroll
      for (int i = 0; i < count; ++i) {
        const int piece = first + i;
        stage(&sums[piece / kPerSlab][piece % kPerSlab * kPieceCols / 2], epilogue,
              buffer_ + i * kPieceBytes);
      }
      publish_to_tma();
      named_barrier(barrier_, kWarpgroup);
      if (is_leader()) {
#pragma unroll
        for (int i = 0; i < count; ++i) {
          const int piece_row = row + (first + i) / kPerSlab * kSlabRows;
          const int piece_col = col + (first + i) % kPerSlab * kPieceCols;
          tma_store(p_.c_pieces, kSwap ? piece_row : piece_col, kSwap ? piece_col : piece_row,
                    buffer_ + i * kPieceBytes);
        }
        commit_tma_stores();
      }
      __syncwarp();
    }
  }

  MATMUX_DEVICE void finish() const {
    if (is_leader()) drain_tma_stores();
    __syncwarp();
  }

 private:
  static constexpr bool kSwap = G.tiling.swap;
  static constexpr int kRingBytes = G.ring_bytes();
  static constexpr int kPieces = G.pieces();
  static constexpr int kBuffered = G.buffered_pieces();
  static constexpr int kPieceCols = G.piece_cols();
  static constexpr int kPieceBytes = G.piece_bytes();
  static constexpr int kPerSlab = G.cols / kPieceCols;
  static constexpr u32 kPitch = (kSwap ? kSlabRows : kPieceCols) * sizeof(Out);

  static MATMUX_DEVICE bool is_leader() { return threadIdx.x % kWarpgroup == 0; }

  /// TMA's swizzle for rows of kPitch bytes: the 128-byte line's number permutes its 16-byte chunks.
  static MATMUX_DEVICE u32 swizzle(u32 offset) { return offset ^ (offset / 128 % (kPitch / 16) * 16); }

  /// Lays a piece out as it is in c. stmatrix takes two 8x8 blocks at a time; lanes 0-15 name their rows.
  static MATMUX_DEVICE void stage(const float* values, const Epilogue& epilogue, u32 piece) {
    const u32 block_row = threadIdx.x / 32 % 4 * 16 + (lane() & 8);
#pragma unroll
    for (int col = 0; col < kPieceCols; col += 8, values += 4) {
      const u32 upper = sm80::pack<Out>(epilogue(values[0]), epilogue(values[1]));
      const u32 lower = sm80::pack<Out>(epilogue(values[2]), epilogue(values[3]));
      if constexpr (kSwap) {
        const u32 to = piece + col * kPitch + swizzle(lane() % 8 * kPitch + block_row * sizeof(Out));
        asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(to), "r"(upper),
                     "r"(lower)
                     : "memory");
      } else {
        const u32 to = piece + (swizzle((block_row + lane() % 8) * kPitch) ^ u32(col * sizeof(Out)));
        asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};" ::"r"(to), "r"(upper),
                     "r"(lower)
                     : "memory");
      }
    }
  }

  const Params& p_;
  u32 buffer_;
  u32 barrier_;
};

}  // namespace matmux::sm90
