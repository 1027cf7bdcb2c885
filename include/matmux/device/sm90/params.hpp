#pragma once

#include "matmux/device/common/epilogue.hpp"
#include "matmux/device/common/tile_order.hpp"

namespace matmux::sm90 {

/// A CUtensorMap, without its header.
struct alignas(128) TensorMap {
  u64 opaque[16];
};

/// An operand's boxes. TMA is several times slower at filling rows beyond the end with zeros than at loading
/// real ones, so the last box has a map of its own, and the rest of its tile keeps stale bytes. Those reach
/// only results that are dropped.
struct Source {
  TensorMap whole, edge;
};

/// When a kernel lets the next one in its stream start.
enum class Release : u8 { on_exit, after_wait, near_end };

/// How far b may come while the previous kernel still runs. Whatever that kernel writes, L2 stays right.
enum class Early : u8 { nowhere, into_l2, into_ring };

/// A kernel's side of programmatic dependent launch.
struct Overlap {
  bool wait_first;  ///< otherwise the wait comes last, so that completion still implies the predecessor's
  Early early_b;
  Release release;
  int release_lead;  ///< near_end: the K steps still to be requested at the release, at least 1
  int step_ns;       ///< between early requests of K steps
  int lead_ns;       ///< by which those run ahead, so that the first few go out at once
};

struct Params {
  TileOrder order;  ///< counts clusters' tiles
  Overlap overlap;
  int k_steps;       ///< in all
  int split_steps;   ///< in each split of K but the last
  int box_m, box_n;  ///< the lines of a and of b that a tile loads
  int stages;
  int barrier_offset;
  int last_scale_block;
  bool copies_scales_in_bulk;  ///< those of a are contiguous along M, from multiples of 16 bytes
  bool streams_b;              ///< all its readers run together, so it need not stay in L2
  EpilogueParams epilogue;
  BlockScales scales;
  Source a, b;
  TensorMap c_pieces, residual_pieces;
};

}  // namespace matmux::sm90
