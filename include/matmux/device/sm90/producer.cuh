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

/// The rows of one operand that a block loads for one tile. Blocks that share an operand each load a slice
/// of it for all.
template <int kSharers>
class Slice {
 public:
  MATMUX_DEVICE Slice(const Source& source, int tile_row, int tile_rows, int extent, u32 index, u16 sharers,
                      u64 policy)
      : first_row_(tile_row + index * (tile_rows / kSharers)),
        offset_((first_row_ - tile_row) * kBlockK),
        map_(first_row_ >= extent                          ? nullptr
             : first_row_ + tile_rows / kSharers <= extent ? &source.whole
                                                           : &source.edge),
        arriving_rows_(greater(lesser(tile_rows, extent - tile_row), 0)),
        sharers_(sharers),
        policy_(policy) {}

  /// From all sharers together.
  MATMUX_DEVICE int arriving_rows() const { return arriving_rows_; }

  MATMUX_DEVICE void request(u32 tile, int k, Mbarrier full) const {
    if constexpr (kSharers > 1) {
      if (map_ != nullptr) tma_multicast(tile + offset_, *map_, k, first_row_, full, sharers_, policy_);
    } else {
      if (map_ != nullptr) tma_load(tile, *map_, k, first_row_, full, policy_);
    }
  }

 private:
  int first_row_;
  u32 offset_;
  const TensorMap* map_;
  int arriving_rows_;
  u16 sharers_;
  u64 policy_;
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

  /// Requests as much of a constant b as the ring holds, and only then waits for the previous kernel.
  MATMUX_DEVICE void start(const Work& work) {
    if (p_.overlap.early_b) {
      requested_early_ = lesser(ring_.stages(), work.end - work.begin);
      const Slices slices = slices_of(work);
      Ring<G> ahead = ring_;
#pragma unroll 1
      for (int i = 0; i < requested_early_; ++i, ahead.advance()) request_b(ahead, slices, work.begin + i);
    }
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
      request<!G.tiling.swap>(ring_, slices.a, step);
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

  struct Slices {
    Slice<Place::kN> a;
    Slice<Place::kM> b;
  };

  MATMUX_DEVICE Slices slices_of(const Work& work) const {
    return {{p_.a, work.m, p_.box_m, p_.m, Place::n(), Place::sharers_of_a(), l2_policy(false)},
            {p_.b, work.n, p_.box_n, p_.n, Place::m(), Place::sharers_of_b(), l2_policy(p_.streams_b)}};
  }

  /// b always goes first, so it announces the bytes of the whole stage.
  static MATMUX_DEVICE void request_b(const Ring<G>& ring, const Slices& slices, int step) {
    ring.full().arrive_expecting((slices.a.arriving_rows() + slices.b.arriving_rows()) * G.tiling.k);
    request<G.tiling.swap>(ring, slices.b, step);
  }

  template <bool kIsRowOperand, class AnySlice>
  static MATMUX_DEVICE void request(const Ring<G>& ring, const AnySlice& slice, int step) {
#pragma unroll
    for (int block = 0; block < G.k_blocks; ++block) {
      slice.request(kIsRowOperand ? ring.rows(block) : ring.cols(block),
                    (step * G.k_blocks + block) * kBlockK, ring.full());
    }
  }

  const Params& p_;
  Ring<G> ring_;
  int requested_early_ = 0;
};

}  // namespace matmux::sm90
