#pragma once

namespace matmux {

/// How a kernel cuts up the product, in the caller's M, N and K. A config's name spells it out.
struct Tiling {
  int m = 0;
  int n = 0;
  int k = 0;  ///< On a GPU this counts bytes of a, so that one config serves every type.
  /// Swap A and B: b takes the fixed-height side of the matrix instruction, and a the flexible side.
  bool swap = false;
  int stages = 0;  ///< The depth of the load pipeline, or 0 where it is sized at launch.
  int cluster_m = 1;
  int cluster_n = 1;
  int split_k = 1;        ///< So many blocks of a cluster share a tile's K.
  int blocks_per_sm = 1;  ///< 2 leaves room for the next launch to start beside this one.
  /// The ping-pong schedule: two warpgroups have a tile each, and one multiplies while the other stores.
  bool turns = false;
  /// Sliced-K: so many warpgroups of a block share the K of each stage. Only a b that is decoded needs it.
  int slices = 1;

  constexpr bool operator==(const Tiling&) const = default;
};

}  // namespace matmux
