// The product on CDNA, for any type, stride and shape. While four waves multiply a step of K from LDS, the
// next is on its way from global memory into their registers.
#pragma once

#include "matmux/device/cdna/wave_tile.cuh"
#include "matmux/device/simt/rows.cuh"

namespace matmux::cdna {

template <KernelSpec S>
class Tiled {
  static constexpr Tiling T = S.tiling;
  static constexpr Mainloop L = S.loop;

 public:
  using Params = simt::GeneralParams;
  static constexpr int threads = simt::kThreads;

  template <class Hooks>
  static MATMUX_DEVICE void run(const Params& p, const Hooks& hooks) {
    __shared__ __align__(256) u8 lds[kSharedBytes];
    const i64 tiles_m = ceil_div(i64{p.epilogue.m}, T.m);
    const i64 tiles_n = ceil_div(i64{p.epilogue.n}, kWidth);
#pragma unroll 1
    for (i64 work = first_work(); work < tiles_m * tiles_n * p.planes.count; work += simt::block_count()) {
      const i64 plane = work / (tiles_m * tiles_n);
      simt::Region region = region_at(p, work % (tiles_m * tiles_n), tiles_m, tiles_n);
      Wave wave;
      multiply(wave, lds, p, region, plane * p.planes.depth, min(p.k, (plane + 1) * p.planes.depth));
      region.m += plane * p.epilogue.m;  // planes lie one below another
      write(wave, reinterpret_cast<Sum*>(lds), p, region, hooks);
    }
  }

 private:
  static constexpr Geometry G{T};
  static constexpr int kSharedBytes = G.shared_bytes();
  static constexpr int kStageBytes = G.stage_bytes();
  static constexpr int kSubtileRows = G.subtile_rows();
  static constexpr int kSumPitch = G.sum_pitch();
  static constexpr int kWidth = L.gated ? T.n / 2 : T.n;  // of c
  static constexpr int kArchitecture = kChip == Chip::gfx942 ? 942 : 950;
  static constexpr DType kStagedA = staged_type(L.a.type, L.b.type, kArchitecture);
  static constexpr DType kStagedB = staged_type(L.b.type, L.a.type, kArchitecture);

  using Wave = WaveTile<T, L, kStagedA, kStagedB>;
  using Sum = typename Wave::Sum;
  using LinesA = Lines<T.m, false>;
  using LinesB = Lines<T.n, L.gated>;
  using PanelA = Panel<L.a, kStagedA, LinesA, T.k>;
  using PanelB = Panel<L.b, kStagedB, LinesB, T.k>;

  /// The sums as the epilogue reads them, doubled for each e4m3 operand that gfx942 staged at half its value.
  struct SubtileSums {
    simt::SharedSums<Sum, kSumPitch> staged;

    template <int kSize>
    MATMUX_DEVICE Vec<kSize, Sum> read(int row, int col) const {
      Vec<kSize, Sum> sums = staged.template read<kSize>(row, col);
      for (Sum& sum : sums.lanes) sum *= PanelA::factor * PanelB::factor;
      return sums;
    }
  };

  /// The hardware assigns blocks round-robin to eight dies (XCDs), each with its own L2. This renumbers them,
  /// so that each die gets neighbouring tiles.
  static MATMUX_DEVICE u32 first_work() {
    constexpr u32 dies = 8;
    const u32 block = simt::block_index(), share = simt::block_count() / dies;
    return block < share * dies ? block % dies * share + block / dies : block;
  }

  /// The raster order: tiles go down a group of rows and then across, so that the tiles that run together
  /// form roughly a square, and share operands in L2.
  static MATMUX_DEVICE simt::Region region_at(const Params& p, i64 tile, i64 tiles_m, i64 tiles_n) {
    constexpr i64 raster_group = 8;
    const i64 top = tile / (raster_group * tiles_n) * raster_group;
    const u32 within = tile - top * tiles_n, height = min(raster_group, tiles_m - top);
    return simt::Region::clipped(p.epilogue, (top + within % height) * T.m, i64{within / height} * kWidth,
                                 T.m, kWidth, kWidth);
  }

  /// Adds [begin, end) of K. A round fetches one step, and meanwhile multiplies the one before.
  static MATMUX_DEVICE void multiply(Wave& wave, u8* lds, const Params& p, const simt::Region& region,
                                     i64 begin, i64 end) {
    const LinesA rows{region.m, region.rows};
    const LinesB cols{region.n, region.cols, p.epilogue.n};
    PanelA a(p.a, rows);
    PanelB b(p.b, cols);
    typename Wave::Scales scales, next_scales;
    u8* stage = lds;

    const auto depth_at = [&](i64 k) { return int(min<i64>(Wave::depth, end - k)); };
    const auto fetch = [&](i64 k) __attribute__((always_inline)) {
      a.fetch(k, depth_at(k));
      b.fetch(k, depth_at(k));
      next_scales = Wave::fetch_scales(p.scales, rows, cols, k, depth_at(k));
    };
    const auto publish = [&](i64 k) __attribute__((always_inline)) {
      a.publish(stage, k, depth_at(k));
      b.publish(stage + T.m * T.k, k, depth_at(k));
      scales = next_scales;
      simt::__syncthreads();
    };

    if (begin >= end) return;
    fetch(begin);
#pragma unroll 1
    for (i64 k = begin; k < end; k += Wave::depth) {
      publish(k);
      if (k + Wave::depth < end) fetch(k + Wave::depth);
      wave.add_step(stage, stage + T.m * T.k, scales);
      // With two stages, one barrier in each round is enough: the one that follows the filling of the next
      // stage also frees this one.
      if constexpr (T.stages == 2) stage = stage == lds ? lds + kStageBytes : lds;
      if constexpr (T.stages == 1) simt::__syncthreads();
    }
    if constexpr (T.stages == 2) simt::__syncthreads();
  }

  template <class Hooks>
  static MATMUX_DEVICE void write(const Wave& wave, Sum* subtile, const Params& p, const simt::Region& region,
                                  const Hooks& hooks) {
    const EpilogueOf<S> epilogue(p.epilogue);
    const simt::RowWriter<kSubtileRows, kWidth, threads, 1, EpilogueOf<S>, Hooks> writer(
        epilogue, hooks, simt::thread_index());
#pragma unroll 1
    for (int row = 0; row < region.rows; row += kSubtileRows) {
      wave.publish(subtile, row);
      simt::__syncthreads();
      simt::Region part = region;
      part.m += row;
      part.rows = min(kSubtileRows, region.rows - row);
      writer.write(part, SubtileSums{{subtile}});
      simt::__syncthreads();
    }
  }
};

}  // namespace matmux::cdna
