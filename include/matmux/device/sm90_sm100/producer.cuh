// The producer: the one thread that issues a block's TMA loads, and plays its part in programmatic dependent
// launch (PDL).
#pragma once

#include "matmux/device/sm90_sm100/operand_loader.cuh"
#include "matmux/device/sm90_sm100/pipeline.cuh"
#include "matmux/device/sm90_sm100/tile_scheduler.cuh"

namespace matmux::sm90_sm100 {

template <StageGeometry G>
class Producer {
 public:
  MATMUX_DEVICE Producer(const Params& params, const Pipeline<G>& pipeline)
      : p_(params), pipeline_(pipeline) {}

  /// One thread calls this before anything else, since the first load cannot start without the maps.
  static MATMUX_DEVICE void prefetch_tensormaps(const Params& params) {
    if constexpr (!kIsPacked) prefetch_tensormap(params.b.whole);
    if constexpr (kLoadsA) prefetch_tensormap(params.a.whole);
  }

  /// Loads all of a scheduler's tiles.
  template <class Scheduler>
  MATMUX_DEVICE void load_all(Scheduler scheduler) {
    Tile tile = scheduler.tile();
    start(tile);
    for (;; tile = scheduler.tile()) {
      scheduler.advance();
      load(tile, !scheduler.has_tile());
      if (!scheduler.has_tile()) break;
    }
  }

  /// Keeps the memory busy with the start of b, and only then waits for the previous kernel.
  MATMUX_DEVICE void start(const Tile& first_tile) {
    if (p_.pdl.early_b != Early::nowhere) request_early(first_tile);
    if (p_.pdl.wait_first) griddepcontrol_wait();
    if (p_.pdl.release == Release::after_wait) griddepcontrol_launch_dependents();
  }

  MATMUX_DEVICE void load(const Tile& tile, bool is_last) {
    const Loaders loaders = loaders_of(tile);
    const bool releases = is_last && p_.pdl.release == Release::near_end;
    const int release_step = releases ? max(tile.k_begin, tile.k_end - p_.pdl.release_lead) : -1;
#pragma unroll 1
    for (int step = tile.k_begin; step < tile.k_end; ++step, pipeline_.advance()) {
      if (step == release_step) griddepcontrol_launch_dependents();
      if (requested_early_ > 0) {
        --requested_early_;
      } else {
        pipeline_.wait_until_empty();
        request_b(pipeline_, loaders, step);
      }
      if constexpr (kLoadsA) request_a(loaders, step);
    }
  }

  MATMUX_DEVICE void finish() {
    if (!p_.pdl.wait_first) {
      griddepcontrol_wait();
      griddepcontrol_launch_dependents();
    }
    // Its peers signal this block's barriers, so it must not exit before they have released their last
    // stages.
    if constexpr (Place::kGroup > 1) {
      for (int stage = 0; stage < pipeline_.stages(); ++stage, pipeline_.advance())
        pipeline_.wait_until_empty();
    }
  }

 private:
  using Place = Cluster<G>;
  static constexpr int kBlockDepth = G.block_depth();
  static constexpr int kHalves = G.halves;
  static constexpr bool kDecodes = G.loop.decodes_b();
  static constexpr bool kIsPacked = G.loop.b.packing.is_packed();
  static constexpr Grouping kGrouping = G.loop.grouping;
  static constexpr bool kLoadsA = G.loop.loads_a_by_tma();
  // Each half of b comes in so many requests a stage, of so much K.
  static constexpr int kRequestsOfB = kDecodes ? G.k_units() : G.k_blocks;
  static constexpr int kDepthOfB = kDecodes ? kUnitDepth : kBlockDepth;

  /// Where b has two halves, its loader runs twice: for the gates, and for the ups, which lie c's width
  /// further on.
  struct Loaders {
    OperandLoader<G.loop.a.layout, G.tiling.m, Place::kN, kGrouping> a;
    conditional_t<kIsPacked, PackedLoader<G.unit_bytes(), Place::kM>,
                  OperandLoader<G.loop.b.layout, G.tiling.n / kHalves, Place::kM, kGrouping>>
        b;
    int up_offset;
  };

  MATMUX_DEVICE const auto& source_of_b() const {
    if constexpr (kIsPacked) {
      return p_.packed;
    } else {
      return p_.b;
    }
  }

  MATMUX_DEVICE Loaders loaders_of(const Tile& tile) const {
    // A listed tile may start at any row, so it has no map for its edge. It loads on into the next group.
    const int extent = lists_tiles(kGrouping) ? tile.m + p_.box_m : tile.m_end;
    const Group& of = tile.group;
    constexpr bool is_grouped = kGrouping != Grouping::none;
    return {{p_.a, is_grouped ? min(of.a, p_.last_of_a) : 0, tile.m, p_.box_m, extent, Place::n()},
            {source_of_b(), is_grouped ? min(of.b, p_.last_of_b) : 0, tile.n, p_.box_n / kHalves, tile.n_end,
             Place::m()},
            tile.n_end};
  }

  /// Early requests go out at about the pace at which the memory can serve them. If every SM asked for all
  /// its stages at once, the memory's queues would fill for microseconds. The previous kernel's last stores
  /// would stand in those queues too, and they are what this kernel is waiting for.
  MATMUX_DEVICE void request_early(const Tile& tile) {
    const Loaders loaders = loaders_of(tile);
    // A narrow b is used up sooner than the wait ends, so what does not fit in the stages goes on into L2.
    const int steps = min(kDecodes ? p_.pdl.most_early_steps : pipeline_.stages(), tile.steps());
    const u32 began = globaltimer();
    Pipeline<G> ahead = pipeline_;
#pragma unroll 1
    for (int i = 0; i < steps; ++i, ahead.advance()) {
      const u32 due = max(i * p_.pdl.step_ns - p_.pdl.lead_ns, 0);
      do {
        if (pipeline_.previous_kernel_done().test(0)) return;
      } while (globaltimer() - began < due);
      if (p_.pdl.early_b == Early::into_smem && (!kDecodes || i < pipeline_.stages())) {
        request_b(ahead, loaders, tile.k_begin + i);
        ++requested_early_;
      } else {
        prefetch_b(loaders, tile.k_begin + i);
      }
    }
  }

  MATMUX_DEVICE void prefetch_b(const Loaders& loaders, int step) const {
#pragma unroll
    for (int i = 0; i < kRequestsOfB * kHalves; ++i) {
      loaders.b.prefetch((step * kRequestsOfB + i % kRequestsOfB) * kDepthOfB,
                         i / kRequestsOfB * loaders.up_offset, l2_policy(p_.streams_b));
    }
  }

  /// b is always requested before a, so this tells the barrier how many bytes the whole stage has.
  MATMUX_DEVICE void request_b(const Pipeline<G>& stage, const Loaders& loaders, int step) const {
    int bytes = !kLoadsA ? 0 : G.k_blocks * loaders.a.arriving_bytes(0);
#pragma unroll
    for (int i = 0; i < kRequestsOfB; ++i)
      bytes += kHalves * loaders.b.arriving_bytes((step * kRequestsOfB + i) * kDepthOfB);
    stage.full().arrive_expect_tx(bytes);
#pragma unroll
    for (int i = 0; i < kRequestsOfB * kHalves; ++i) {
      const int block = i % kRequestsOfB;
      const int half = i / kRequestsOfB;
      const u32 to = kDecodes ? stage.units(block) + half * (stage.unit_stride() / 2)
                              : (G.tiling.swap ? stage.rows(block) : stage.cols(block)) +
                                    half * (p_.box_n / 2) * kBlockBytes;
      loaders.b.request(to, (step * kRequestsOfB + block) * kDepthOfB, half * loaders.up_offset, stage.full(),
                        Place::sharers_of_b(), l2_policy(p_.streams_b));
    }
  }

  MATMUX_DEVICE void request_a(const Loaders& loaders, int step) const {
#pragma unroll
    for (int block = 0; block < G.k_blocks; ++block) {
      loaders.a.request(G.tiling.swap ? pipeline_.cols(block) : pipeline_.rows(block),
                        (step * G.k_blocks + block) * kBlockDepth, 0, pipeline_.full(), Place::sharers_of_a(),
                        l2_policy(false));
    }
  }

  const Params& p_;
  Pipeline<G> pipeline_;
  int requested_early_ = 0;  ///< the first tile's K steps whose b is already on its way
};

}  // namespace matmux::sm90_sm100
