#pragma once

namespace matmux {

/// How a kernel cuts up the product, in the caller's M, N and K. It is the kernel's template argument.
struct Tiling {
  int m = 0;
  int n = 0;
  int k = 0;          ///< in bytes on a GPU, so that a config serves every type
  bool swap = false;  ///< b takes the fixed-height side of the matrix instruction, and a the flexible one
  int stages = 0;     ///< depth of the load pipeline; 0 where it is sized at launch
  int cluster_m = 1;
  int cluster_n = 1;
  int split_k = 1;
  int blocks_per_sm = 1;  ///< 2 leaves room for the next launch to start beside this one
  bool turns = false;     ///< two warpgroups have a tile each, and one multiplies while the other stores

  constexpr bool operator==(const Tiling&) const = default;
};

}  // namespace matmux
