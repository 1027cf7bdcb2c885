// The large-M kernel. One block stays on each SM and walks the tiles, its producer running ahead into the
// next tile while the consumers store the last. Blocks of a cluster take neighbouring tiles, and multicast
// the operand that those share.
#pragma once

#include "matmux/device/sm90/row_store.cuh"
#include "matmux/device/sm90/staged_store.cuh"

namespace matmux::sm90 {

template <Tiling T, Mainloop L, Store kStore, class Known>
class Persistent {
  static constexpr PersistentGeometry kLayout{T, L, kStore};
  static constexpr Geometry G = kLayout;
  using Place = Cluster<G>;

  template <class Hooks>
  using Output = Choose<kStore == Store::rows, RowStore<kLayout, Epilogue<Known>, Hooks>,
                        StagedStore<kLayout, Epilogue<Known>, Hooks>>;

 public:
  using Params = sm90::Params;
  static constexpr int threads = G.threads();
  static constexpr int blocks_per_sm = 1;

  template <class Hooks>
  static MATMUX_DEVICE void run(const Params& p, const Hooks& hooks) {
    constexpr int barrier_offset = kLayout.data_bytes();
    const Ring<G> ring(G.rows, kLayout.stages, barrier_offset);
    Producer<G>::prefetch_descriptors(p);
    Output<Hooks>::set_up();
    ring.set_up();
    specialise<G>(
        [&](u32 warp) {
          if (warp == 0 && elect_one()) load_operands(p, ring);
          if (L.block_scaled && warp > 0) load_scales(p, ring, warp - 1);
        },
        [&](u32 index) { consume(p, hooks, ring, index); });
  }

 private:
  static constexpr int kFetchLeadSteps = 12;
  static constexpr int kMostStepsBetweenSends = 8;

  /// A cluster at an edge may hold tiles wholly outside c. Their blocks still load for their peers.
  static MATMUX_DEVICE Work work_at(const Params& p, u32 position) {
    const TileIndex tile = p.order[position];
    return {.m = int(tile.m * T.cluster_m + Place::m()) * T.m,
            .n = int(tile.n * T.cluster_n + Place::n()) * (T.n / G.halves),
            .begin = 0,
            .end = p.k_steps};
  }

  static MATMUX_DEVICE void load_operands(const Params& p, const Ring<G>& ring) {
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

  static MATMUX_DEVICE void load_scales(const Params& p, const Ring<G>& ring, int index) {
    ScaleLoader<G> loader(p, ring, index);
    for (u32 position = Place::index(); position < p.order.size(); position += Place::count())
      loader.load(work_at(p, position));
  }

  template <class Hooks>
  static MATMUX_DEVICE void consume(const Params& p, const Hooks& hooks, const Ring<G>& ring, u32 index) {
    ring.pass_gate(p.overlap);
    const Epilogue<Known> epilogue(p.epilogue);
    Output<Hooks> output(p, epilogue, hooks, index);
    if constexpr (T.turns) {
      take_turns(p, ring, output, index);
    } else {
      share_tiles(p, ring, output, index);
    }
    output.finish();
  }

  template <class AnyOutput>
  static MATMUX_DEVICE void share_tiles(const Params& p, const Ring<G>& ring, AnyOutput& output, u32 index) {
    Consumer<G> consumer(ring, index);
    // The store's own requests go out between runs, since a test for the right step would slow every step.
    constexpr int early_runs = greater(AnyOutput::kSends, 1);
    const int last_run = output.fetches() ? lesser(p.k_steps / 2, int{kFetchLeadSteps}) : 0;
    const int short_run = lesser((p.k_steps - last_run) / (early_runs + 1), int{kMostStepsBetweenSends});
    const int long_run = p.k_steps - last_run - (early_runs - 1) * short_run;

    for (u32 position = Place::index(); position < p.order.size(); position += Place::count()) {
      const Work work = work_at(p, position);
      const int first_row = consumer.first_row();
      const Index corner{work.m + (T.swap ? 0 : first_row), work.n + (T.swap ? first_row : 0)};
      typename Consumer<G>::Sums sums;
      output.begin(corner);
      consumer.start(sums);
#pragma unroll 1
      for (int run = 0; run < early_runs + (output.fetches() ? 1 : 0); ++run) {
        if (run < AnyOutput::kSends) output.send(run);
        if (run == early_runs) output.fetch(corner);
        consumer.multiply(sums, run == early_runs ? last_run : run == early_runs - 1 ? long_run : short_run);
      }
      output.write(sums, corner);
    }
  }

  template <class AnyOutput>
  static MATMUX_DEVICE void take_turns(const Params& p, Ring<G> ring, AnyOutput& output, u32 index) {
    constexpr u32 first_barrier = 1 + kMaxConsumers;  // after the stores'
    ring.skip(index * p.k_steps);
    for (u32 position = Place::index() + index * Place::count(); position < p.order.size();
         position += 2 * Place::count(), ring.skip(2 * p.k_steps)) {
      const Work work = work_at(p, position);
      const Index corner{work.m, work.n};
      output.begin(corner);
      if (output.fetches()) output.fetch(corner);
      Consumer<G> consumer(ring, 0);
      typename Consumer<G>::Sums sums;
      consumer.start(sums);
      if (position >= Place::count()) named_barrier(first_barrier + index, 2 * kWarpgroup);
      consumer.multiply_alone(sums, p.k_steps, [&] {
        if (position + Place::count() < p.order.size())
          arrive_at_named_barrier(first_barrier + 1 - index, 2 * kWarpgroup);
      });
      output.write(sums, corner);
    }
  }
};

}  // namespace matmux::sm90
