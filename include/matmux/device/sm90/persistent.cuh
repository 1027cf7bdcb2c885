// The large-M kernel. One block stays on each SM and walks the tiles, its producer running ahead into the
// next tile while the consumers store the last. Blocks of a cluster take neighbouring tiles, and multicast
// the operand that those share.
#pragma once

#include "matmux/device/sm90/producer.cuh"
#include "matmux/device/sm90/tile_store.cuh"

namespace matmux::sm90 {

template <Tiling T, class Out, template <PersistentGeometry, class> class Store>
class Persistent {
  static constexpr PersistentGeometry kLayout{T};
  static constexpr Geometry G = kLayout;
  using Place = Cluster<G>;

 public:
  using Params = sm90::Params;
  static constexpr int threads = G.threads();

  static MATMUX_DEVICE void run(const Params& p) {
    constexpr int barrier_offset = kLayout.data_bytes();
    const Ring<G> ring(G.rows, T.stages, barrier_offset);
    Producer<G>::prefetch_descriptors(p);
    ring.set_up();
    specialise<G>(
        [&](bool is_first_warp) {
          if (is_first_warp && elect_one()) produce(p, ring);
        },
        [&](u32 index) { consume(p, ring, index); });
  }

 private:
  /// A cluster at an edge may hold tiles wholly outside c. Their blocks still load for their peers.
  static MATMUX_DEVICE Work work_at(const Params& p, u32 position) {
    const TileIndex tile = p.order[position];
    return {.m = int(tile.m * T.cluster_m + Place::m()) * T.m,
            .n = int(tile.n * T.cluster_n + Place::n()) * T.n,
            .begin = 0,
            .end = p.k_steps};
  }

  static MATMUX_DEVICE void produce(const Params& p, const Ring<G>& ring) {
    Producer<G> producer(p, ring);
    Work work = work_at(p, Place::index());
    producer.start(work);
    for (u32 next = Place::index() + Place::count();; next += Place::count()) {
      const bool is_last = next >= p.order.size();
      producer.load(work, is_last);
      if (is_last) break;
      work = work_at(p, next);
    }
    producer.finish();
  }

  static MATMUX_DEVICE void consume(const Params& p, const Ring<G>& ring, u32 index) {
    Consumer<G> consumer(ring, index);
    const Store<kLayout, Out> store(p, index);
    if (p.overlap.wait_first) wait_for_previous_kernel();
    const Epilogue epilogue(p.epilogue);

    for (u32 position = Place::index(); position < p.order.size(); position += Place::count()) {
      const Work work = work_at(p, position);
      typename Consumer<G>::Sums sums;
      consumer.multiply(sums, p.k_steps);
      store.write(sums, epilogue, (T.swap ? work.n : work.m) + consumer.first_row(),
                  T.swap ? work.m : work.n);
    }
    store.finish();
  }
};

}  // namespace matmux::sm90
