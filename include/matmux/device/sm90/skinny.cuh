// The small-M kernel, whose job is to stream b. Operands are mostly swapped, so that a's few rows take
// wgmma's flexible side. A block then loads box_n lines of b, a number chosen at launch to give every SM an
// equal share; wgmma reads whole slabs regardless, and the surplus is dropped. The blocks of a cluster split
// K, and add up their partial sums through each other's shared memory, always in the order of their ranks.
#pragma once

#include "matmux/device/simt/rows.cuh"
#include "matmux/device/sm90/consumer.cuh"

namespace matmux::sm90 {

template <Tiling T, Mainloop L, class Known>
class Skinny {
  static constexpr SkinnyGeometry kLayout{T, L};
  static constexpr Geometry G = kLayout;
  using Place = Cluster<G>;
  using Sum = typename Consumer<G>::Sum;

 public:
  using Params = sm90::Params;
  static constexpr int threads = G.threads();
  static constexpr int blocks_per_sm = T.blocks_per_sm;

  template <class Hooks>
  static MATMUX_DEVICE void run(const Params& p, const Hooks& hooks) {
    Producer<G>::prefetch_descriptors(p);
    const Ring<G> ring(T.swap ? p.box_n : T.m, p.stages, p.barrier_offset);
    const Work work = find_work(p);
    ring.set_up();
    specialise<G>([&](u32 warp) { produce(p, ring, work, warp); },
                  [&](u32 index) { consume(p, hooks, ring, work, index); });
  }

 private:
  static constexpr int kConsumerThreads = G.consumer_threads();
  static constexpr bool kHasSpareRegisters = G.consumer_registers() - G.registers_needed() >= 24;
  static constexpr int kPitch = kLayout.partial_pitch();

  static MATMUX_DEVICE Sum* partials() { return reinterpret_cast<Sum*>(shared_memory()); }
  static MATMUX_DEVICE void sync_consumers() { named_barrier(1, kConsumerThreads); }

  /// Where K is split beyond a cluster, each row of the grid fills one plane of partial sums.
  static MATMUX_DEVICE u32 plane() { return blockIdx.y; }

  static MATMUX_DEVICE Work find_work(const Params& p) {
    const int begin = int(plane() * T.split_k + Place::split()) * p.split_steps;
    return {.m = int(Place::index() % p.order.tiles_m * T.cluster_m + Place::m()) * T.m,
            .n = int(Place::index() / p.order.tiles_m * T.cluster_n + Place::n()) * (p.box_n / G.halves),
            .begin = begin,
            .end = lesser(begin + p.split_steps, p.k_steps)};
  }

  static MATMUX_DEVICE void produce(const Params& p, const Ring<G>& ring, const Work& work, u32 warp) {
    Producer<G> producer(p, ring);
    if (warp == 0 && elect_one()) {
      producer.start(work);
      producer.load(work, true);
    }
    if (L.block_scaled && warp > 0) ScaleLoader<G>(p, ring, warp - 1).load(work);
    // A cluster barrier counts every thread, so these warps attend both of the consumers' meetings.
    if constexpr (T.split_k > 1) {
      __syncwarp();
      cluster_meet();
      cluster_meet();
    }
    if (warp == 0 && elect_one()) producer.finish();
  }

  template <class Hooks>
  static MATMUX_DEVICE void consume(const Params& p, const Hooks& hooks, const Ring<G>& ring,
                                    const Work& work, u32 index) {
    Consumer<G> consumer(ring, index);
    simt::Patch patch(p.epilogue, work.m, work.n, T.m, p.box_n / G.halves, p.box_n / 2);
    ring.pass_gate(p.overlap);
    const Epilogue<Known> epilogue(p.epilogue);
    const simt::RowWriter<T.m, T.n / G.halves, kConsumerThreads, T.split_k, Epilogue<Known>, Hooks> writer(
        epilogue, hooks, threadIdx.x, Place::split());
    patch.m += i64{plane()} * p.epilogue.m;  // planes lie one below another, and have no inputs

    const auto sums_of_k = [] {
      if constexpr (T.split_k > 1) {
        return ClusterSums{};
      } else {
        return simt::SharedSums<Sum, kPitch>{partials()};
      }
    }();
    const auto multiply = [&] {
      typename Consumer<G>::Sums sums;
      consumer.start(sums);
      consumer.multiply(sums, work.end - work.begin);
      sync_consumers();  // the sums overwrite the ring
      share(sums, consumer.first_row());
      T.split_k > 1 ? cluster_sync() : sync_consumers();
    };
    if (kHasSpareRegisters && writer.takes_one_batch()) {
      writer.write_after(patch, sums_of_k, multiply);
    } else {
      simt::prefetch_inputs(epilogue, patch, threadIdx.x, kConsumerThreads);
      __syncwarp();
      multiply();
      writer.write(patch, sums_of_k);
    }
    if constexpr (T.split_k > 1) cluster_meet();  // peers may still be reading this block's sums
  }

  /// Lays the block's sums out in shared memory, in c's orientation.
  static MATMUX_DEVICE void share(const typename Consumer<G>::Sums& sums, int first_row) {
    constexpr int row_step = T.swap ? 1 : kPitch;
    constexpr int col_step = T.swap ? kPitch : 1;
    Sum* corner = partials() + (first_row + fragment_row()) * row_step + fragment_col() * col_step;
#pragma unroll
    for (int slab = 0; slab < G.slabs; ++slab) {
#pragma unroll
      for (int i = 0; i < Consumer<G>::kValues; i += 2) {
        Sum* to = corner + (slab * kSlabRows + i % 4 * 4) * row_step + i / 4 * 8 * col_step;
        if constexpr (T.swap) {
          to[0] = sums[slab][i];
          to[col_step] = sums[slab][i + 1];
        } else {
          *reinterpret_cast<Vec<2, Sum>*>(to) = {{sums[slab][i], sums[slab][i + 1]}};
        }
      }
    }
  }

  struct ClusterSums {
    template <int kWidth>
    MATMUX_DEVICE Vec<kWidth, Sum> read(int row, int col) const {
      const u32 own = shared_address(partials() + row * kPitch + col);
      Vec<kWidth, Sum> sum;
#pragma unroll
      for (u32 split = 0; split < T.split_k; ++split) {
        const auto part = load_from_peer<Vec<kWidth, Sum>>(
            peer_address(own, Place::rank_of(Place::m(), Place::n(), split)));
#pragma unroll
        for (int i = 0; i < kWidth; ++i) sum[i] = split == 0 ? part[i] : sum[i] + part[i];
      }
      return sum;
    }
  };
};

}  // namespace matmux::sm90
