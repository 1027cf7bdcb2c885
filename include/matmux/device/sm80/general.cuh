// The kernel that takes anything, on any card from sm_80 on. Operands go through registers into two stages of
// shared memory, so they may have any stride and alignment.
#pragma once

#include "matmux/device/simt/overlap.cuh"
#include "matmux/device/simt/rows.cuh"
#include "matmux/device/sm80/packed_panel.cuh"
#include "matmux/device/sm80/panel.cuh"
#include "matmux/device/sm80/warp_product.cuh"

namespace matmux::sm80 {

template <KernelSpec S>
class General {
  static constexpr Tiling T = S.tiling;
  static constexpr Mainloop L = S.loop;

 public:
  using Params = GeneralParams;
  static constexpr int threads = kThreads;
  static constexpr int blocks_per_sm = 1;

  template <class Hooks>
  static MATMUX_DEVICE void run(const Params& p, const Hooks& hooks) {
    griddepcontrol_wait();
    const EpilogueOf<S> epilogue(p.epilogue);
    const RowWriter<T.m, kWidth, threads, 1, EpilogueOf<S>, Hooks> writer(epilogue, hooks, threadIdx.x);
    const i64 tiles = count_tiles(p);
#pragma unroll 1
    for (i64 work = blockIdx.x; work < tiles * p.planes.count; work += gridDim.x) {
      const i64 plane = work / tiles;
      Region region = region_at(p, work % tiles);
      prefetch_inputs(epilogue, region, threadIdx.x, threads);
      multiply(p, region, plane * p.planes.depth, min(p.k, (plane + 1) * p.planes.depth));
      region.m += plane * p.epilogue.m;  // planes lie one below another
      writer.write(region, SharedSums<Sum, kSumPitch>{reinterpret_cast<const Sum*>(shared_memory())});
      __syncthreads();
    }
  }

 private:
  static constexpr GeneralGeometry G{T};
  static constexpr DType kShared = GeneralGeometry::shared_type(L.multiplied_type());
  static constexpr int kDepth = G.depth(kShared);
  static constexpr int kPitch = G.pitch();
  static constexpr int kSumPitch = G.sum_pitch();
  static constexpr int kStageBytes = G.stage_bytes();
  static constexpr int kWidth = L.gated ? T.n / 2 : T.n;  // of c
  static constexpr int kWarpsDown = T.m > 16 ? 2 : 1;
  static constexpr int kWarpRows = T.m / kWarpsDown;
  static constexpr int kWarpCols = T.n / (threads / 32 / kWarpsDown);
  static constexpr int kDown = kWarpRows / 16;
  static constexpr int kAcross = kWarpCols / 8;
  static_assert(kScaleBlock % kDepth == 0, "a step has one scale");

  using Warp = WarpProduct<kShared, kShared != DType::f32 || L.tf32, kDown, kAcross, T.k, kPitch>;
  using Sum = Element<L.sum_type()>;

  static MATMUX_DEVICE i64 width(const Params& p) {
    return i64{p.epilogue.n} * (S.epilogue.interleaved ? 2 : 1);
  }
  static MATMUX_DEVICE TileOrder order(const Params& p) {
    const auto tiles_m = u32(ceil_div(i64{p.epilogue.m}, T.m));
    return {tiles_m, u32(ceil_div(width(p), kWidth)), 16};
  }

  static MATMUX_DEVICE i64 count_tiles(const Params& p) {
    if constexpr (L.grouping != Grouping::none) return p.groups.tiles(L.grouping, order(p));
    return i64{order(p).tiles_m} * order(p).tiles_n;
  }

  static MATMUX_DEVICE Region region_at(const Params& p, i64 position) {
    const u32 tiles_m = order(p).tiles_m;
    const GroupTile tile =
        L.grouping != Grouping::none
            ? p.groups.tile(L.grouping, u32(position), order(p), T.m, p.epilogue.m)
            : GroupTile{{}, int(position % tiles_m * T.m), p.epilogue.m, u32(position / tiles_m)};
    const i64 n = i64{tile.n} * kWidth;
    return {tile.m, n,         min(int{T.m}, tile.m_end - tile.m), int(min<i64>(kWidth, width(p) - n)),
            kWidth, tile.group};
  }

  static MATMUX_DEVICE u32 warp_row() { return threadIdx.x / 32 % kWarpsDown * kWarpRows; }
  static MATMUX_DEVICE u32 warp_col() { return threadIdx.x / 32 / kWarpsDown * kWarpCols; }
  static MATMUX_DEVICE int row_of(int i, int value) {
    return warp_row() + i * 16 + Warp::place() / 4 + value / 2 * 8;
  }
  static MATMUX_DEVICE int col_of(int j, int value) {
    return warp_col() + j * 8 + Warp::place() % 4 * 2 + value % 2;
  }

  static MATMUX_DEVICE auto panel_of_b(const Params& p, const PanelLines& lines, int matrix) {
    if constexpr (L.b.packing.format != Format::plain) {
      return PackedPanel<L.b.packing, kShared, T.n, G>(p.packed, lines, matrix);
    } else {
      return Panel<L.b, kShared, T.n, G>(p.b, lines, matrix);
    }
  }

  /// Leaves the region's sums over [begin, end) of K in shared memory.
  static MATMUX_DEVICE void multiply(const Params& p, const Region& region, i64 begin, i64 end) {
    Panel<L.a, kShared, T.m, G> a(
        p.a, {region.m, T.m / 2, region.rows, region.rows - T.m / 2, region.group.rows}, region.group.a);
    auto b = panel_of_b(p,
                        {region.n, L.gated ? p.epilogue.n : T.n / 2, region.cols,
                         L.gated ? region.cols : region.cols - T.n / 2},
                        region.group.b);
    Sum sums[kDown][kAcross][4] = {};

    // A round fetches one step while it multiplies the one before.
    int stage = 0;
#pragma unroll 1
    for (i64 k = begin; k < end + kDepth && begin < end; k += kDepth, stage ^= 1) {
      if (k < end) {
        a.fetch(k, end);
        b.fetch(k, end);
      }
      if (k > begin) add_step(sums, p, region, shared_memory() + (stage ^ 1) * kStageBytes, k - kDepth);
      if (k < end) {
        a.publish(shared_memory() + stage * kStageBytes);
        b.publish(shared_memory() + stage * kStageBytes + T.m * kPitch);
      }
      __syncthreads();
    }

    Sum* shared = reinterpret_cast<Sum*>(shared_memory());
#pragma unroll
    for (int i = 0; i < kDown * kAcross * 2; ++i) {
      const int down = i / 2 / kAcross, across = i / 2 % kAcross, value = i % 2 * 2;
      *reinterpret_cast<Vec<2, Sum>*>(shared + row_of(down, value) * kSumPitch + col_of(across, value)) = {
          {sums[down][across][value], sums[down][across][value + 1]}};
    }
    __syncthreads();
  }

  static MATMUX_DEVICE void add_step(Sum (&sums)[kDown][kAcross][4], const Params& p, const Region& region,
                                     const u8* stage, i64 k) {
    const u8* a = stage + warp_row() * kPitch;
    const u8* b = stage + (T.m + warp_col()) * kPitch;
    if constexpr (!L.block_scaled()) {
      Warp::add(sums, a, b);
    } else {
      const auto scale = [&](const Strided<const void>& scales, i64 line, int matrix) {
        return scales.data != nullptr ? *scales.at<const float>(line, k / kScaleBlock, matrix) : 1;
      };
      float row_scales[2 * kDown], col_scales[2 * kAcross];
#pragma unroll
      for (int i = 0; i < 2 * kDown; ++i)
        row_scales[i] = scale(
            p.scales.a, region.group.row_of_a(region.m + min(row_of(i / 2, i % 2 * 2), region.rows - 1)),
            region.group.a);
#pragma unroll
      for (int j = 0; j < 2 * kAcross; ++j) {
        const int col = col_of(j / 2, j % 2);
        const i64 n = region.n + min(col % kWidth, region.cols - 1) + col / kWidth * i64{p.epilogue.n};
        col_scales[j] = scale(p.scales.b, n / kScaleBlock, region.group.b);
      }
      typename Warp::Sums partials = {};
      Warp::add(partials, a, b);
#pragma unroll
      for (int i = 0; i < kDown * kAcross * 4; ++i) {
        const int down = i / 4 / kAcross, across = i / 4 % kAcross, value = i % 4;
        sums[down][across][value] += float(partials[down][across][value]) *
                                     (row_scales[2 * down + value / 2] * col_scales[2 * across + value % 2]);
      }
    }
  }
};

}  // namespace matmux::sm80
