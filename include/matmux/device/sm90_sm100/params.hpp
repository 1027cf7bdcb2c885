// The launch parameters of the Hopper and Blackwell kernels.
#pragma once

#include "matmux/device/common/epilogue.hpp"
#include "matmux/device/common/tile_order.hpp"

namespace matmux::sm90_sm100 {

/// A CUtensorMap, declared here so that no CUDA header is needed.
struct alignas(128) TensorMap {
  u64 opaque[16];
};

/// An operand's tensor maps. TMA is several times slower at zero-filling rows beyond the end than at loading
/// real ones, so the last, shorter box has a map of its own. The rest of that tile keeps stale bytes, which
/// reach only results that are never stored.
struct OperandMaps {
  TensorMap whole, edge;
};

/// When a kernel lets the next one in its stream start.
enum class Release : u8 { on_exit, after_wait, near_end };

/// How far b may be loaded while the previous kernel still runs. A prefetch into L2 is always safe, since L2
/// is coherent with whatever that kernel writes. A load into shared memory needs `constant_b`.
enum class Early : u8 { nowhere, into_l2, into_smem };

/// A kernel's part in programmatic dependent launch (PDL).
struct PdlParams {
  /// Otherwise the wait comes last, so that this kernel's completion still implies the previous one's.
  bool wait_first;
  Early early_b;
  Release release;
  int release_lead;  ///< For near_end: how many K steps are still to be requested at the release, at least 1.
  int most_early_steps;  ///< for a b that is decoded
  int step_ns;           ///< The interval between early requests of K steps.
  int lead_ns;  ///< How far those requests run ahead of their pace, so that the first few go out at once.
};

/// The work that the tile scheduler hands out. A "K step" is the part of K in one stage of the pipeline.
struct SchedulerParams {
  TileOrder order;  ///< It counts the tiles of whole clusters.
  int m, n;         ///< of c; but where gates and ups are interleaved, n is b's
  int k_steps;      ///< in all
  int split_steps;  ///< in each split of K but the last
};

struct Params {
  SchedulerParams work;
  PdlParams pdl;
  int box_m, box_n;  ///< the lines of a and of b that a block loads for a tile
  int stages;
  int barrier_offset;
  int last_scale_block;
  bool copies_scales_in_bulk;  ///< The scales of a are contiguous along M, and aligned to 16 bytes.
  bool streams_b;              ///< All readers of a line of b run together, so it need not stay in L2.
  EpilogueParams epilogue;
  BlockScales scales;
  PackedMatrix packed;  ///< a packed b, which needs no tensor map
  OperandMaps a, b;
  TensorMap c_subtiles, residual_subtiles;
  GroupParams groups;
  /// The last matrix that each tensor map has. It is 0 for an operand that every group shares.
  int last_of_a, last_of_b, last_of_residual;
  Strided<const void> rows_of_a;  ///< where TMA does not load them
  int k;
};

}  // namespace matmux::sm90_sm100
