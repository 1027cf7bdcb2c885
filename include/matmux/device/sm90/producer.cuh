// The thread that loads the operands, and keeps the block's place in the chain of dependent launches.
#pragma once

#include "matmux/device/sm90/ring.cuh"
#include "matmux/device/sm90/tma.cuh"

namespace matmux::sm90 {

/// A block's piece of the product: its corner of c, and its K steps [begin, end).
struct Work {
  int m, n;
  int begin, end;
};

/// The lines of one operand that a block loads for one tile. Blocks that share an operand each load a slice
/// of it for all. A slice is one box, or for a transposed operand up to kLines / kChunkLines of them.
template <Layout kLayout, int kLines, int kSharers>
class Slice {
 public:
  /// Of the `lines` from `first` on, those before `extent` exist.
  MATMUX_DEVICE Slice(const Source& source, int first, int lines, int extent, u32 index)
      : offset_(index * (lines / kSharers)),
        first_(first + offset_),
        own_lines_(lesser(lines / kSharers, extent - first_)),
        map_(kLayout == Layout::transposed || own_lines_ == lines / kSharers ? &source.whole : &source.edge),
        arriving_lines_(round_up(greater(lesser(lines, extent - first), 0),
                                 kLayout == Layout::transposed ? kChunkLines : 1)) {}

  /// From all sharers together.
  MATMUX_DEVICE int arriving_lines() const { return arriving_lines_; }

  /// Loads from `skip` lines further on in the operand.
  MATMUX_DEVICE void request(u32 tile, int k, int skip, Mbarrier full, u16 sharers, u64 policy) const {
    for_each_box(k, skip, [&](int line, int inner, int outer) {
      const u32 to = tile + (offset_ + line) * kBlockBytes;
      if constexpr (kSharers > 1) {
        tma_multicast(to, *map_, inner, outer, full, sharers, policy);
      } else {
        tma_load(to, *map_, inner, outer, full, policy);
      }
    });
  }

  MATMUX_DEVICE void prefetch(int k, int skip, u64 policy) const {
    for_each_box(k, skip, [&](int, int inner, int outer) { tma_prefetch(*map_, inner, outer, policy); });
  }

 private:
  template <class Visit>
  MATMUX_DEVICE void for_each_box(int k, int skip, const Visit& visit) const {
    constexpr bool transposed = kLayout == Layout::transposed;
#pragma unroll
    for (int line = 0; line < (transposed ? kLines / kSharers : 1); line += kChunkLines) {
      if (line >= own_lines_) break;
      const int from = first_ + skip + line;
      visit(line, transposed ? from : k, transposed ? k : from);
    }
  }

  int offset_, first_, own_lines_;
  const TensorMap* map_;
  int arriving_lines_;
};

template <Geometry G>
class Producer {
 public:
  MATMUX_DEVICE Producer(const Params& params, const Ring<G>& ring) : p_(params), ring_(ring) {}

  /// The first thing that a block does, since its first load cannot start without them.
  static MATMUX_DEVICE void prefetch_descriptors(const Params& params) {
    if (threadIdx.x == G.consumers * kWarpgroup) {
      prefetch_descriptor(params.b.whole);
      prefetch_descriptor(params.a.whole);
    }
  }

  /// Keeps the memory busy with the start of b, and only then waits for the previous kernel.
  MATMUX_DEVICE void start(const Work& work) {
    if (p_.overlap.early_b != Early::nowhere) request_early(work);
    if (p_.overlap.wait_first) wait_for_previous_kernel();
    if (p_.overlap.release == Release::after_wait) release_next_kernel();
  }

  MATMUX_DEVICE void load(const Work& work, bool is_last) {
    const Slices slices = slices_of(work);
    const bool releases = is_last && p_.overlap.release == Release::near_end;
    const int release_step = releases ? greater(work.begin, work.end - p_.overlap.release_lead) : -1;
#pragma unroll 1
    for (int step = work.begin; step < work.end; ++step, ring_.advance()) {
      if (step == release_step) release_next_kernel();
      if (requested_early_ > 0) {
        --requested_early_;
      } else {
        ring_.wait_until_empty();
        request_b(ring_, slices, step);
      }
      request_a(slices, step);
    }
  }

  MATMUX_DEVICE void finish() {
    if (!p_.overlap.wait_first) {
      wait_for_previous_kernel();
      release_next_kernel();
    }
    // Peers signal this block's barriers, so it must outlive their last use of the ring.
    if constexpr (Place::kGroup > 1) {
      for (int stage = 0; stage < ring_.stages(); ++stage, ring_.advance()) ring_.wait_until_empty();
    }
  }

 private:
  using Place = Cluster<G>;
  static constexpr int kBlockDepth = G.block_depth();
  static constexpr int kHalves = G.halves;

  /// Under swiglu, b's slice is loaded once from each half.
  struct Slices {
    Slice<G.loop.a.layout, G.tiling.m, Place::kN> a;
    Slice<G.loop.b.layout, G.tiling.n / kHalves, Place::kM> b;
  };

  MATMUX_DEVICE Slices slices_of(const Work& work) const {
    return {{p_.a, work.m, p_.box_m, p_.epilogue.m, Place::n()},
            {p_.b, work.n, p_.box_n / kHalves, p_.epilogue.n, Place::m()}};
  }

  /// At about the memory's own pace. Asked for all at once, a ring for each SM fills the memory's queues for
  /// microseconds, and the previous kernel's last stores, which this one is waiting for, stand behind it.
  MATMUX_DEVICE void request_early(const Work& work) {
    const Slices slices = slices_of(work);
    const int steps = lesser(ring_.stages(), work.end - work.begin);
    const u32 began = nanoseconds();
    Ring<G> ahead = ring_;
#pragma unroll 1
    for (int i = 0; i < steps; ++i, ahead.advance()) {
      const u32 due = greater(i * p_.overlap.step_ns - p_.overlap.lead_ns, 0);
      do {
        if (ring_.gate().test(0)) return;
      } while (nanoseconds() - began < due);
      if (p_.overlap.early_b == Early::into_ring) {
        request_b(ahead, slices, work.begin + i);
        ++requested_early_;
      } else {
        prefetch_b(slices, work.begin + i);
      }
    }
  }

  MATMUX_DEVICE void prefetch_b(const Slices& slices, int step) const {
#pragma unroll
    for (int i = 0; i < G.k_blocks * kHalves; ++i) {
      slices.b.prefetch((step * G.k_blocks + i % G.k_blocks) * kBlockDepth, i / G.k_blocks * p_.epilogue.n,
                        l2_policy(p_.streams_b));
    }
  }

  /// b always goes first, so it announces the bytes of the whole stage.
  MATMUX_DEVICE void request_b(const Ring<G>& ring, const Slices& slices, int step) const {
    ring.full().arrive_expecting((slices.a.arriving_lines() + kHalves * slices.b.arriving_lines()) *
                                 G.tiling.k);
#pragma unroll
    for (int i = 0; i < G.k_blocks * kHalves; ++i) {
      const int block = i % G.k_blocks;
      const int half = i / G.k_blocks;
      const u32 tile =
          (G.tiling.swap ? ring.rows(block) : ring.cols(block)) + half * (p_.box_n / 2) * kBlockBytes;
      slices.b.request(tile, (step * G.k_blocks + block) * kBlockDepth, half * p_.epilogue.n, ring.full(),
                       Place::sharers_of_b(), l2_policy(p_.streams_b));
    }
  }

  MATMUX_DEVICE void request_a(const Slices& slices, int step) const {
#pragma unroll
    for (int block = 0; block < G.k_blocks; ++block) {
      slices.a.request(G.tiling.swap ? ring_.cols(block) : ring_.rows(block),
                       (step * G.k_blocks + block) * kBlockDepth, 0, ring_.full(), Place::sharers_of_a(),
                       l2_policy(false));
    }
  }

  const Params& p_;
  Ring<G> ring_;
  int requested_early_ = 0;
};

}  // namespace matmux::sm90
