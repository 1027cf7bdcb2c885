// The parameters of the kernels that NVIDIA's and AMD's GPUs share, and of their products on strided
// operands.
#pragma once

#include "matmux/device/common/epilogue.hpp"

namespace matmux::simt {

constexpr int kThreads = 256;

/// Where K is split across blocks that do not share a cluster, each split fills a plane of partial sums.
struct Planes {
  int count;
  i64 depth;   ///< of K, in each but the last
  i64 stride;  ///< in elements
};

struct GeneralParams {
  Strided<const void> a;  ///< (M,K)
  Strided<const void> b;  ///< (N,K)
  BlockScales scales;
  PackedMatrix packed;  ///< in the place of b, if that is packed
  EpilogueParams epilogue;
  Planes planes;
  i64 k;
  GroupParams groups;
};

constexpr int kRouteThreads = 1024;

constexpr int kReduceRows = 8;
constexpr int kReduceCols = 128;

struct ReduceParams {
  Strided<const void> sums;  ///< the first plane
  Planes planes;
  EpilogueParams epilogue;
};

constexpr int kRepackLines = 64;
constexpr int kRepackBytes = 256;

struct RepackParams {
  Strided<const void> from;
  Strided<void> to;
  i64 lines, length;
};

}  // namespace matmux::simt
