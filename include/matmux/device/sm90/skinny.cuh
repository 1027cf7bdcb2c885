// The small-M kernel, whose job is to stream b. Operands are mostly swapped, so that a's few rows take
// wgmma's flexible side. A block then loads box_n rows of b, a number chosen at launch to give every SM an
// equal share; wgmma reads whole slabs regardless, and the surplus is dropped. The blocks of a cluster split
// K, and add up their partial sums through each other's shared memory, always in the order of their ranks.
#pragma once

#include "matmux/device/sm80/store.cuh"
#include "matmux/device/sm90/consumer.cuh"
#include "matmux/device/sm90/producer.cuh"

namespace matmux::sm90 {

template <Tiling T, class Out>
class Skinny {
  static constexpr SkinnyGeometry kLayout{T};
  static constexpr Geometry G = kLayout;
  using Place = Cluster<G>;

 public:
  using Params = sm90::Params;
  static constexpr int threads = G.threads();

  static MATMUX_DEVICE void run(const Params& p) {
    Producer<G>::prefetch_descriptors(p);
    const Ring<G> ring(T.swap ? p.box_n : T.m, p.stages, p.barrier_offset);
    const Work work = find_work(p);
    ring.set_up();
    specialise<G>([&](bool is_first_warp) { produce(p, ring, work, is_first_warp); },
                  [&](u32 index) { consume(p, ring, work, index); });
  }

 private:
  static constexpr int kConsumerThreads = G.consumer_threads();
  static constexpr int kPitch = kLayout.partial_pitch();
  // In each turn of the reduction a block takes some rows of the tile, and a thread four neighbours of one.
  static constexpr int kThreadsPerRow = T.n / 4;
  static constexpr int kRowsPerBlock = kConsumerThreads / kThreadsPerRow;
  static constexpr int kRowsPerTurn = kRowsPerBlock * T.split_k;
  static constexpr int kTurns = ceil_div(T.m, kRowsPerTurn);

  static MATMUX_DEVICE float* partials() { return reinterpret_cast<float*>(shared_memory()); }
  static MATMUX_DEVICE void sync_consumers() { named_barrier(1, kConsumerThreads); }

  static MATMUX_DEVICE Work find_work(const Params& p) {
    const int share = ceil_div(p.k_steps, T.split_k);
    const int begin = int(Place::split()) * share;
    const int end = lesser(begin + share, p.k_steps);
    return {.m = int(Place::index() % p.order.tiles_m * T.cluster_m + Place::m()) * T.m,
            .n = int(Place::index() / p.order.tiles_m * T.cluster_n + Place::n()) * p.box_n,
            .begin = begin,
            .end = end};
  }

  static MATMUX_DEVICE void produce(const Params& p, const Ring<G>& ring, const Work& work,
                                    bool is_first_warp) {
    Producer<G> producer(p, ring);
    if (is_first_warp && elect_one()) {
      producer.start(work);
      producer.load(work, true);
    }
    // A cluster barrier counts every thread, so these warps attend both of the consumers' meetings.
    if constexpr (T.split_k > 1) {
      __syncwarp();
      cluster_meet();
      cluster_meet();
    }
    if (is_first_warp && elect_one()) producer.finish();
  }

  static MATMUX_DEVICE void consume(const Params& p, const Ring<G>& ring, const Work& work, u32 index) {
    Consumer<G> consumer(ring, index);
    if (p.overlap.wait_first) wait_for_previous_kernel();
    const Epilogue epilogue(p.epilogue);
    typename Consumer<G>::Sums sums;
    consumer.multiply(sums, work.end - work.begin);

    sync_consumers();  // the sums overwrite the ring
    share(sums, consumer.first_row());
    if constexpr (T.split_k > 1) {
      cluster_sync();
      reduce_and_store(p, work, epilogue);
      cluster_meet();  // peers may still be reading this block's sums
    } else {
      sync_consumers();
      reduce_and_store(p, work, epilogue);
    }
  }

  /// Lays the block's sums out in shared memory, in c's orientation.
  static MATMUX_DEVICE void share(const typename Consumer<G>::Sums& sums, int first_row) {
    constexpr int row_step = T.swap ? 1 : kPitch;
    constexpr int col_step = T.swap ? kPitch : 1;
    float* corner = partials() + (first_row + fragment_row()) * row_step + fragment_col() * col_step;
#pragma unroll
    for (int slab = 0; slab < G.slabs; ++slab) {
#pragma unroll
      for (int i = 0; i < Consumer<G>::kValues; i += 2) {
        float* to = corner + (slab * kSlabRows + i % 4 * 4) * row_step + i / 4 * 8 * col_step;
        if constexpr (T.swap) {
          to[0] = sums[slab][i];
          to[col_step] = sums[slab][i + 1];
        } else {
          *reinterpret_cast<float2*>(to) = {sums[slab][i], sums[slab][i + 1]};
        }
      }
    }
  }

  /// A thread with nothing to do reads a dummy from its own block: without a branch, the loads of all turns
  /// are in flight together.
  static MATMUX_DEVICE float4 reduce(int row, int col, bool is_needed) {
    const float* own = partials() + (is_needed ? row * kPitch + col : 0);
    if constexpr (T.split_k == 1) return *reinterpret_cast<const float4*>(own);
    float4 sum;
#pragma unroll
    for (u32 split = 0; split < T.split_k; ++split) {
      const u32 rank = Place::rank_of(Place::m(), Place::n(), is_needed ? split : Place::split());
      const float4 v = load_from_peer(peer_address(shared_address(own), rank));
      sum = split == 0 ? v : float4{sum.x + v.x, sum.y + v.y, sum.z + v.z, sum.w + v.w};
    }
    return sum;
  }

  static MATMUX_DEVICE void reduce_and_store(const Params& p, const Work& work, const Epilogue& epilogue) {
    const int first_row = Place::split() * kRowsPerBlock + threadIdx.x / kThreadsPerRow;
    const int col = threadIdx.x % kThreadsPerRow * 4;
    const int width = threadIdx.x < kRowsPerBlock * kThreadsPerRow ? lesser(p.box_n, p.n - work.n) - col : 0;
    const int rows = width > 0 ? lesser(int{T.m}, p.m - work.m) : 0;
    const auto finish = [&](float4 v) {
      return float4{epilogue(v.x), epilogue(v.y), epilogue(v.z), epilogue(v.w)};
    };
    Out* to = p.c.at<Out>(work.m + first_row, work.n + col);
    const i64 step = kRowsPerTurn * p.c.row_stride;

    if (p.c_aligned && width >= 4) {
      float4 sums[kTurns];
#pragma unroll
      for (int turn = 0, row = first_row; turn < kTurns; ++turn, row += kRowsPerTurn) {
        sums[turn] = reduce(row, col, row < rows);
      }
#pragma unroll
      for (int turn = 0, row = first_row; turn < kTurns; ++turn, row += kRowsPerTurn, to += step) {
        sm80::store_if(row < rows, to, finish(sums[turn]));
      }
    } else {
#pragma unroll 1
      for (int row = first_row; row < rows; row += kRowsPerTurn, to += step) {
        const float4 y = finish(reduce(row, col, true));
        const float values[] = {y.x, y.y, y.z, y.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (i < width) sm80::store(to + i * p.c.col_stride, values[i]);
        }
      }
    }
    __syncwarp();
  }
};

}  // namespace matmux::sm90
