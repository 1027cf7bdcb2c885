// The persistent kernel's fast way of writing a tile: staged in shared memory, and stored by TMA.
#pragma once

#include "matmux/device/sm90/consumer.cuh"
#include "matmux/device/sm90_sm100/epilogue_inputs.cuh"

namespace matmux::sm90 {

/// Runs the epilogue on the fragments where they are, and lays the results out in shared memory, from where
/// TMA writes them while the next tile is multiplied. A residual comes the same way in reverse, into the same
/// place. A sink takes the results straight from the registers.
template <PersistentGeometry G, class AnyEpilogue, class Hooks>
class StagedStore {
  using Sum = Element<G.loop.sum_type()>;

 public:
  /// How many of a tile's subtiles wait in the buffer for send(). A burst of TMA stores would hold up the
  /// next tile's loads. A promoting consumer has no time to send during its main loop, and ping-pong has no
  /// need.
  static constexpr int kSends =
      G.promotes || G.tiling.turns || Hooks::has_sink ? 0 : (G.subtiles() - 1) % G.buffered_subtiles() + 1;

  MATMUX_DEVICE StagedStore(const Params& params, const AnyEpilogue& epilogue, const Hooks& hooks,
                            u32 consumer)
      : p_(params), epilogue_(epilogue), hooks_(hooks), consumer_(consumer) {
    if (!Hooks::has_sink && is_leader()) prefetch_tensormap(p_.c_subtiles);
  }

  /// This comes before WarpRoles::init(), which ends in a barrier for the whole block.
  static MATMUX_DEVICE void init() {
    if (kHasResidual && threadIdx.x == 0) {
      for (int consumer = 0; consumer < G.consumers; ++consumer) residual_barrier(consumer).init(1);
      fence_mbarrier_init();
    }
  }

  /// `part` starts at the consumer's own corner of the tile. The loads complete during the main loop.
  MATMUX_DEVICE void begin(const Tile& part) {
    if constexpr (kLoadsEarly) load_lines(part);
  }

  MATMUX_DEVICE bool fetches() const {
    const EpilogueOps ops = epilogue_.ops();
    return kHasResidual || ops.token_scale || ops.channel_scale || ops.has_bias;
  }

  /// Comes late in the main loop, when the last tile has left the buffer.
  MATMUX_DEVICE void fetch(const Tile& part) const {
    constexpr int height = kOutTiles * kMmaRows;
    const simt::Region region = part.region(kSwap ? G.cols : height, kSwap ? height : kOutCols);
    if constexpr (kLoadsEarly) {
      fill_table();
    } else {
      simt::prefetch_scales_and_bias(epilogue_, region, threadIdx.x % kWarpgroup);
    }
    if (kHasResidual && is_leader()) {
      tma_store_wait();
      residual_barrier(consumer_).arrive_expect_tx(kSubtiles * kSubtileBytes);
#pragma unroll
      for (int subtile = 0; subtile < kSubtiles; ++subtile) {
        const Index at = subtile_corner({part.m, part.n}, subtile);
        tma_load(buffer(subtile), p_.residual_subtiles,
                 corner<kGrouping>(at.col, at.row, min(part.group.c, p_.last_of_residual)),
                 residual_barrier(consumer_), l2_policy(false));
      }
    }
    __syncwarp();
  }

  MATMUX_DEVICE void write(const Sum (&sums)[G.mma_tiles][G.cols / 2], const Tile& part) {
    Results y;
    if (epilogue_.ops().out == DType::i32) {  // INT32 has no epilogue, and passes as its bits.
#pragma unroll
      for (int i = 0; i < kOutTiles * kOutCols / 2; ++i)
        y[i % kOutTiles][i / kOutTiles] = __builtin_bit_cast(float, sums[i % G.mma_tiles][i / G.mma_tiles]);
      return store(y, part);
    }
    activate(y, sums, part);
    add_residual(y);
    if constexpr (Hooks::has_map) map(y, part);
    if constexpr (Hooks::has_sink) {
      sink(y, part);
    } else {
      store(y, part);
    }
  }

  MATMUX_DEVICE void send(int index) const {
    if (has_unsent_) request_stores(unsent_, kSubtiles - kSends, index, index + 1);
  }

  MATMUX_DEVICE void send_all() {
    if (kSends > 0 && has_unsent_) request_stores(unsent_, kSubtiles - kSends, 0, kSends);
    has_unsent_ = false;
  }

  MATMUX_DEVICE void finish() {
    send_all();
    drain();
  }

 private:
  using Column = typename AnyEpilogue::Column;
  static constexpr bool kSwap = G.tiling.swap;
  static constexpr Grouping kGrouping = G.loop.grouping;
  static constexpr bool kHasResidual = G.store == Store::staged_residual;
  static constexpr int kOutCols = G.out_cols();
  static constexpr int kOutTiles = G.out_mma_tiles();
  static constexpr int kMmaTilesApart = G.mma_tile_stride();
  static constexpr int kSubtiles = G.subtiles();
  static constexpr int kBuffered = G.buffered_subtiles();
  static constexpr int kSubtileCols = G.subtile_cols();
  static constexpr int kSubtileBytes = G.subtile_bytes();
  static constexpr int kPerMmaTile = kOutCols / kSubtileCols;
  static constexpr int kBufferOffset = G.pipeline_bytes();
  static constexpr int kTableOffset = G.pipeline_bytes() + G.buffer_bytes();
  static constexpr int kBarrierOffset = G.data_bytes() + 2 * kMaxStages * 8;
  static constexpr u32 kOutSize = G.out_size();
  static constexpr u32 kPitch = (kSwap ? kMmaRows : kSubtileCols) * kOutSize;
  static constexpr int kColsAThread = ceil_div(G.cols, kWarpgroup);
  static constexpr bool kLoadsEarly = AnyEpilogue::specialization == Specialization::full &&
                                      G.consumer_registers() - G.registers_needed() >= 8;
  using Results = float[kOutTiles][kOutCols / 2];

  struct Destination {
    int m, n, m_end, matrix;
  };

  static MATMUX_DEVICE bool is_leader() { return threadIdx.x % kWarpgroup == 0; }
  static MATMUX_DEVICE int table_col(int turn) { return turn * kWarpgroup + int(threadIdx.x % kWarpgroup); }
  static MATMUX_DEVICE Mbarrier residual_barrier(u32 consumer) {
    return {shared_address(shared_memory()) + kBarrierOffset + consumer * 8};
  }
  static MATMUX_DEVICE float* values_of(Results& y, int subtile) {
    return &y[subtile / kPerMmaTile][subtile % kPerMmaTile * kSubtileCols / 2];
  }
  MATMUX_DEVICE void sync() const { bar_sync(1 + consumer_, kWarpgroup); }
  MATMUX_DEVICE u32 buffer(int subtile) const {
    return shared_address(shared_memory()) + kBufferOffset +
           (consumer_ * kBuffered + subtile) * kSubtileBytes;
  }

  /// From a place along wgmma's axes to one in c.
  static MATMUX_DEVICE Index in_c(Index corner, int row, int col) {
    return {int(corner.row) + (kSwap ? col : row), int(corner.col) + (kSwap ? row : col)};
  }

  static MATMUX_DEVICE Index subtile_corner(Index corner, int subtile) {
    return in_c(corner, subtile / kPerMmaTile * kMmaRows, subtile % kPerMmaTile * kSubtileCols);
  }

  template <bool kIsColumnOfC>
  MATMUX_DEVICE Column line(const Tile& part, int offset) const {
    constexpr int up = kSwap ? kMmaTilesApart : kOutCols;
    const bool is_up = kIsColumnOfC && G.loop.gated && offset >= up;
    return inputs_of_line<kIsColumnOfC>(epilogue_, part, offset - (is_up ? up : 0), is_up);
  }

  MATMUX_DEVICE bool uses_table() const { return needs_column_table<kSwap>(epilogue_); }

  MATMUX_DEVICE Column* table() const {
    return reinterpret_cast<Column*>(shared_memory() + kTableOffset) + consumer_ * G.cols;
  }

  MATMUX_DEVICE void load_lines(const Tile& part) {
#pragma unroll
    for (int i = 0; i < 2 * G.mma_tiles; ++i)
      rows_[i] = line<kSwap>(part, i / 2 * kMmaTilesApart + i % 2 * 8 + fragment_row());
#pragma unroll
    for (int i = 0; i < kColsAThread; ++i) cols_[i] = line<!kSwap>(part, min(table_col(i), G.cols - 1));
  }

  MATMUX_DEVICE void fill_table() const {
    if (!uses_table()) return;
#pragma unroll
    for (int i = 0; i < kColsAThread; ++i) {
      if (table_col(i) < G.cols) table()[table_col(i)] = cols_[i];
    }
    sync();
  }

  MATMUX_DEVICE void activate(Results& y, const Sum (&sums)[G.mma_tiles][G.cols / 2], const Tile& part) {
    if constexpr (!kLoadsEarly) {
      load_lines(part);
      fill_table();
    }
    const auto linear = [&](int mma_tile, int i) {
      const Column row = rows_[2 * mma_tile + i / 2 % 2];
      const Column col = uses_table() ? table()[i / 4 * 8 + fragment_col() + i % 2] : cols_[0];
      return kSwap ? epilogue_.linear(sums[mma_tile][i], col.scale, row)
                   : epilogue_.linear(sums[mma_tile][i], row.scale, col);
    };
#pragma unroll
    for (int i = 0; i < kOutCols / 2; ++i) {
#pragma unroll
      for (int mma_tile = 0; mma_tile < kOutTiles; ++mma_tile) {
        const float up = !G.loop.gated ? 0
                         : kSwap       ? linear(G.mma_tiles - 1, i)
                                       : linear(mma_tile, i + kOutCols / 2);
        y[mma_tile][i] = epilogue_.activate(linear(mma_tile, i), up);
      }
    }
  }

  MATMUX_DEVICE void add_residual(Results& y) {
    if constexpr (kHasResidual) {
      residual_barrier(consumer_).wait(residual_phase_);
      residual_phase_ ^= 1;
    }
    const bool is_bf16 = epilogue_.ops().out == DType::bf16;
#pragma unroll
    for (int subtile = 0; subtile < kSubtiles; ++subtile) {
      float* values = values_of(y, subtile);
      const u32 first = kHasResidual ? first_block() : 0;
#pragma unroll
      for (int col = 0; col < kSubtileCols; col += 8, values += 4) {
        u32 pairs[2] = {};
        if constexpr (kHasResidual) ldmatrix<kSwap>(pairs, buffer(subtile) + block_offset(first, col));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const u16 bits = pairs[i / 2] >> i % 2 * 16;
          values[i] = epilogue_.finish(values[i], is_bf16 ? to_float(Bf16{bits}) : to_float(F16{bits}));
        }
      }
    }
  }

  /// Inside c the calls are unconditional, so that the loads of all of them can be in flight together.
  MATMUX_DEVICE void map(Results& y, const Tile& part) const {
    const Index corner{part.m, part.n};
    const auto is_inside = [&](Index at) { return at.row < part.m_end && at.col < part.n_end; };
    const auto each = [&](bool checks) {
#pragma unroll
      for (int i = 0; i < kOutCols / 2; ++i) {
#pragma unroll
        for (int mma_tile = 0; mma_tile < kOutTiles; ++mma_tile) {
          const Index first = in_c(corner, fragment_row(), fragment_col());
          const Index step = in_c({}, mma_tile * kMmaRows + i / 2 % 2 * 8, i / 4 * 8 + i % 2);
          const Index at{first.row + step.row, first.col + step.col};
          if (!checks || is_inside(at)) y[mma_tile][i] = hooks_.map(at, y[mma_tile][i]);
        }
      }
    };
    if (is_inside(in_c(corner, kOutTiles * kMmaRows - 1, kOutCols - 1))) {
      each(false);
    } else {
      each(true);
    }
    __syncwarp();
  }

  /// The lane with the bit clear gives its `high` for its partner's `low`.
  static MATMUX_DEVICE void trade(float& low, float& high, u32 bit) {
    const bool is_upper = (lane() & bit) != 0;
    const float received = __shfl_xor_sync(~0U, is_upper ? low : high, bit);
    low = is_upper ? received : low;
    high = is_upper ? high : received;
  }

  /// Lanes trade values until each has four neighbours along N. Unswapped, two lanes share two blocks of
  /// eight columns; swapped, four lanes transpose their four values.
  MATMUX_DEVICE void sink(const Results& y, const Tile& part) const {
    static_assert(!kHasResidual && (kSwap || kOutCols % 16 == 0));
    const Index corner{part.m, part.n};
    const u32 warp_row = threadIdx.x / 32 % 4 * 16;
    const Index first =
        kSwap ? in_c(corner, warp_row + (lane() & 8) + lane() / 16 * 4, fragment_col() + lane() / 4 % 2)
              : in_c(corner, fragment_row(), lane() % 2 * 8 + lane() % 4 / 2 * 4);
    const int rows_left = part.m_end - int(first.row);
    const int cols_left = part.n_end - int(first.col);
#pragma unroll
    for (int i = 0; i < kOutTiles * kOutCols / 8; ++i) {
      const int mma_tile = i / (kOutCols / 8), four = i % (kOutCols / 8);
      const float* from = &y[mma_tile][kSwap ? 4 * four : four / 2 * 8 + four % 2 * 2];
      Vec<4> v{{from[0], from[1], from[kSwap ? 2 : 4], from[kSwap ? 3 : 5]}};
      if constexpr (kSwap) {
        trade(v[0], v[1], 4);
        trade(v[2], v[3], 4);
      }
      trade(v[0], v[2], kSwap ? 8 : 1);
      trade(v[1], v[3], kSwap ? 8 : 1);
      const Index step =
          in_c({}, mma_tile * kMmaRows + (kSwap ? 0 : four % 2 * 8), kSwap ? four * 8 : four / 2 * 16);
      if (step.row < rows_left && step.col < cols_left)
        hooks_.sink({first.row + step.row, first.col + step.col}, v);
    }
    sync();  // the table may now be refilled
  }

  MATMUX_DEVICE void store(Results& y, const Tile& part) {
    const Destination to{part.m, part.n, part.m_end, batches_rows(kGrouping) ? part.group.c : 0};
#pragma unroll
    for (int first = 0; first < kSubtiles; first += kBuffered) {
      const int count = min(int{kBuffered}, kSubtiles - first);
      if constexpr (!kHasResidual) {
        drain();
        sync();
      }
#pragma unroll
      for (int i = 0; i < count; ++i) stage(values_of(y, first + i), buffer(i));
      fence_proxy_async();
      sync();
      if (first < kSubtiles - kSends) request_stores(to, first, 0, count);
    }
    unsent_ = to;
    has_unsent_ = true;
  }

  /// Places `begin` to `end` of the buffer, which starts with subtile `first`.
  MATMUX_DEVICE void request_stores(const Destination& to, int first, int begin, int end) const {
    if (is_leader()) {
#pragma unroll
      for (int i = begin; i < end; ++i) {
        const Index at = subtile_corner({to.m, to.n}, first + i);
        const auto place = corner<kGrouping>(at.col, at.row, to.matrix);
        if constexpr (lists_tiles(kGrouping)) {
          constexpr int height = kSwap ? kSubtileCols : kMmaRows;
          const int rows = min(to.m_end - int(at.row), int{height});
          if (rows > 0) tma_store_ragged<height>(p_.c_subtiles, place, rows, buffer(i));
        } else {
          tma_store(p_.c_subtiles, place, buffer(i));
        }
      }
      tma_store_commit();
    }
    __syncwarp();
  }

  MATMUX_DEVICE void drain() const {
    if (is_leader()) tma_store_wait();
    __syncwarp();
  }

  /// TMA permutes the 16-byte chunks of each 128 bytes by the number of those, unless rows are longer than
  /// that.
  static MATMUX_DEVICE u32 swizzle(u32 offset) {
    return kPitch > kBlockBytes ? offset : offset ^ (offset / 128 % (kPitch / 16) * 16);
  }

  /// Where, in a subtile laid out as c is, lies the row that this lane names for a warp's first 16 x 8. It is
  /// hidden from the compiler, which would keep each address that follows from it through the main loop.
  static MATMUX_DEVICE u32 first_block() {
    const u32 block_row = threadIdx.x / 32 % 4 * 16 + (lane() & 8);
    u32 offset = swizzle(kSwap ? lane() % 8 * kPitch + block_row * 2 : (block_row + lane() % 8) * kPitch);
    asm volatile("" : "+r"(offset));
    return offset;
  }

  static MATMUX_DEVICE u32 block_offset(u32 first, int col) {
    return kSwap ? first + col * kPitch : first ^ u32(col * 2);
  }

  /// There is no matrix store for FP8 or 32 bits, so each lane stores its own neighbours along N.
  MATMUX_DEVICE void stage(const float* values, u32 subtile) const
    requires(kOutSize != 2)
  {
    constexpr int width = kSwap ? 1 : 2;
    char* const first =
        reinterpret_cast<char*>(shared_memory()) + (subtile - shared_address(shared_memory()));
#pragma unroll
    for (int i = 0; i < kSubtileCols / 2; i += width) {
      // The swizzle repeats every eight rows of c, and permutes each row within itself.
      const Index own = in_c({}, fragment_row(), fragment_col() + i % 2);
      const Index step = in_c({}, i / 2 % 2 * 8, i / 4 * 8);
      const u32 start = swizzle(u32(own.row) * kPitch + u32(own.col) * kOutSize);
      char* to = first + step.row * kPitch + (start ^ u32(step.col) * kOutSize);
      Vec<width> v;
      memcpy(&v, values + i, sizeof v);
      if constexpr (kOutSize == 4) {
        *reinterpret_cast<Vec<width>*>(to) = v;
      } else if (epilogue_.ops().out == DType::e4m3) {
        *reinterpret_cast<Vec<width, E4m3>*>(to) = rounded<E4m3>(v);
      } else {
        *reinterpret_cast<Vec<width, E5m2>*>(to) = rounded<E5m2>(v);
      }
    }
  }

  MATMUX_DEVICE void stage(const float* values, u32 subtile) const
    requires(kOutSize == 2)
  {
    const auto pair = [&](const float* two) {
      return epilogue_.ops().out == DType::bf16 ? pack<Bf16>(two[0], two[1]) : pack<F16>(two[0], two[1]);
    };
    const u32 first = first_block();
#pragma unroll
    for (int col = 0; col < kSubtileCols; col += 8, values += 4)
      stmatrix<kSwap>(subtile + block_offset(first, col), pair(values), pair(values + 2));
  }

  const Params& p_;
  const AnyEpilogue& epilogue_;
  const Hooks& hooks_;
  u32 consumer_;
  u32 residual_phase_ = 0;
  bool has_unsent_ = false;
  Destination unsent_;
  Column rows_[2 * G.mma_tiles], cols_[kColsAThread];
};

}  // namespace matmux::sm90
