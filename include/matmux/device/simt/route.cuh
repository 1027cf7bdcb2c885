// The passes that list the tiles of a grouped product, so that its sizes never have to reach the host.
#pragma once

#include "matmux/device/common/groups.hpp"
#include "matmux/device/common/hooks.hpp"
#include "matmux/device/simt/overlap.cuh"
#include "matmux/device/simt/params.hpp"

namespace matmux::simt {

/// A running sum or maximum over a block's threads, and on from one call to the next. Zero starts both.
template <int kLanes, bool kIsMaximum = false>
class BlockScan {
 public:
  using Values = Vec<kLanes, u32>;

  /// What came before this thread's `values`. The whole block calls it.
  MATMUX_DEVICE Values before(const Values& values) {
    __shared__ Values of_warps[32];
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const Values in_warp = across_warp(values);
    __syncthreads();  // The last call has read its totals.
    if (lane == 31) of_warps[warp] = in_warp;
    __syncthreads();
    const Values warps = across_warp(lane < blockDim.x / 32 ? of_warps[lane] : Values{});
    Values result;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const u32 earlier_warps = __shfl_sync(~0U, warps[i], warp - 1),
                earlier_lanes = __shfl_up_sync(~0U, in_warp[i], 1);
      result[i] = join(total_[i], join(warp > 0 ? earlier_warps : 0, lane > 0 ? earlier_lanes : 0));
      total_[i] = join(total_[i], __shfl_sync(~0U, warps[i], 31));
    }
    return result;
  }

  [[nodiscard]] MATMUX_DEVICE const Values& total() const { return total_; }

 private:
  static MATMUX_DEVICE u32 join(u32 x, u32 y) { return kIsMaximum ? max(x, y) : x + y; }

  static MATMUX_DEVICE Values across_warp(Values values) {
#pragma unroll
    for (u32 apart = 1; apart < 32; apart *= 2) {
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        const u32 earlier = __shfl_up_sync(~0U, values[i], apart);
        values[i] = join(values[i], threadIdx.x % 32 >= apart ? earlier : 0);
      }
    }
    return values;
  }

  Values total_{};
};

/// One block, with a thread for each group.
template <Grouping kGrouping>
struct ListTiles {
  using Params = ListParams;
  static constexpr int threads = kRouteThreads;  // at most
  static constexpr int blocks_per_sm = 1;

  template <class Hooks>
  static MATMUX_DEVICE void run(const Params& p, const Hooks& /*none*/) {
    griddepcontrol_wait();
    griddepcontrol_launch_dependents();
    BlockScan<1, true> ends;
    BlockScan<1> entries;
#pragma unroll 1
    for (i64 first = 0; first < p.sizes.cols; first += blockDim.x) {
      const i64 group = first + threadIdx.x;
      const int size = group < p.sizes.cols ? p.clamped(int(group)) : 0;
      const int begin = kGrouping == Grouping::offsets ? int(ends.before({{u32(size)}})[0]) : 0;
      const int end = max(begin, size);
      p.list.add({int(group), begin, end, entries.before({{p.list.entries_for(end - begin)}})[0]});
    }
    if (threadIdx.x == 0) *p.list.size = entries.total()[0];
  }
};

/// A counting sort of the pairs. Every block counts all of them, which is quick, and places only its own
/// share, so no block waits for another. The order within an expert depends on timing, but no result depends
/// on that.
struct Route {
  using Params = RouteParams;
  static constexpr int threads = kRouteThreads;  // at most
  static constexpr int blocks_per_sm = 1;

  template <class Hooks>
  static MATMUX_DEVICE void run(const Params& p, const Hooks& /*none*/) {
    __shared__ u32 earlier[kMostExperts], later[kMostExperts];  // than the start of this block's share
    const Routing& routing = p.routing;
    for (int expert = threadIdx.x; expert < routing.experts; expert += blockDim.x)
      earlier[expert] = later[expert] = 0;
    __syncthreads();
    griddepcontrol_wait();
    griddepcontrol_launch_dependents();

    const u32 pairs = u32(routing.ids.rows) * routing.top_k();
    const u32 share = ceil_div(pairs, gridDim.x), first = min(blockIdx.x * share, pairs);
    const u32 end = min(first + share, pairs);
    const int own_first = first + threadIdx.x < end ? routing.expert(first + threadIdx.x) : -1;
    count(routing, 0, first, earlier);
    count(routing, first, pairs, later);
    __syncthreads();
    list_tiles(p, earlier, later);
    __syncthreads();

#pragma unroll 1
    for (u32 pair = first + threadIdx.x; pair < end; pair += blockDim.x) {
      const int expert = pair < first + blockDim.x ? own_first : routing.expert(pair);
      const int place = expert >= 0 ? int(atomicAdd(&earlier[expert], 1)) : -1;
      p.places[pair] = place;
      if (place >= 0) p.tokens[place] = int(pair / routing.top_k());
    }
  }

 private:
  static MATMUX_DEVICE void count(const Routing& routing, u32 begin, u32 end, u32* counts) {
    constexpr int in_flight = 8;
#pragma unroll 1
    for (u32 pair = begin + threadIdx.x; pair < end; pair += in_flight * blockDim.x) {
      int experts[in_flight];
#pragma unroll
      for (int i = 0; i < in_flight; ++i)
        experts[i] = pair + i * blockDim.x < end ? routing.expert(pair + i * blockDim.x) : -1;
#pragma unroll
      for (const int expert : experts) {
        if (expert >= 0) atomicAdd(&counts[expert], 1);
      }
    }
  }

  /// Also turns `earlier` into the first sorted row of this block's share of each expert.
  static MATMUX_DEVICE void list_tiles(const Params& p, u32* earlier, const u32* later) {
    BlockScan<4> scan;
#pragma unroll 1
    for (int first = 0; first < p.routing.experts; first += blockDim.x) {
      const int expert = first + threadIdx.x;
      const int rows = expert < p.routing.experts ? int(earlier[expert] + later[expert]) : 0;
      const auto before =
          scan.before({{p.lists[0].entries_for(rows), p.lists[1].entries_for(rows), u32(rows)}});
      const int begin = int(before[2]);
      if (rows > 0) earlier[expert] += begin;
#pragma unroll
      for (u32 i = 0; i < 2; ++i) {
        if (blockIdx.x == i % gridDim.x) p.lists[i].add({expert, begin, begin + rows, before[i]});
      }
    }
    if (blockIdx.x == 0 && threadIdx.x == 0) {
      *p.lists[0].size = scan.total()[0];
      *p.lists[1].size = scan.total()[1];
    }
  }
};

}  // namespace matmux::simt
