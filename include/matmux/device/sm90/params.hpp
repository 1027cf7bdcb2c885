#pragma once

#include "matmux/device/common/epilogue.hpp"
#include "matmux/device/common/strided.hpp"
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
enum class Release : int { on_exit, after_wait, near_end };

/// A kernel's side of programmatic dependent launch.
struct Overlap {
  bool wait_first;  ///< otherwise the wait comes last, so that completion still implies the predecessor's
  bool early_b;     ///< b is constant: its loads may start before the wait
  Release release;
  int release_lead;  ///< near_end: the K steps still to be requested at the release, at least 1
};

struct Params {
  Source a, b;
  TensorMap c_pieces;
  Strided<void> c;
  EpilogueParams epilogue;
  TileOrder order;  ///< counts clusters' tiles
  Overlap overlap;
  int m, n;
  int k_steps;
  int box_m, box_n;  ///< the rows of a and of b that a tile loads
  int stages;
  int barrier_offset;
  bool streams_b;  ///< all its readers run together, so it need not stay in L2
  bool c_aligned;  ///< rows are contiguous and start at multiples of 16 bytes
};

}  // namespace matmux::sm90
