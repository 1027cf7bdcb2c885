// What the host hands to the Metal kernels. Both compilers read this file, and the structs have no padding,
// enum or bool on which they could differ.
#pragma once

#include "matmux/device/common/formula.hpp"

// Not `metal`, which in a shader is Apple's namespace.
namespace matmux::m5 {

MATMUX_CONSTANT int kSimdWidth = 32;
MATMUX_CONSTANT int kSimdGroups = 4;
MATMUX_CONSTANT int kThreads = kSimdGroups * kSimdWidth;

/// The K tile in bytes: one run() of matmul2d takes so much of K, and split-K cuts at multiples of it.
MATMUX_CONSTANT int kStepBytes = 128;

MATMUX_CONSTANT int kReduceRows = 2;
MATMUX_CONSTANT int kReduceCols = kThreads / kReduceRows;

MATMUX_CONSTANT int kNamedBuffers = 8;

/// Threadgroup memory holds one K tile of both operands, and afterwards the tile's sums.
MATMUX_FN constexpr int threadgroup_bytes(int rows, int cols) {
  return max((rows + cols) * kStepBytes, rows * cols * 4);
}

enum Format : u8 { kAbsent, kF16, kBf16, kF32, kI8, kI32 };

/// Matrices come by address and not as bound buffers, which Metal assumes never to alias.
#ifdef __METAL_VERSION__
using Address = device char*;
#else
using Address = u64;
#endif

struct Matrix {
  Address data;
  i64 row_stride, col_stride;
  int format;       ///< a Format
  float if_absent;  ///< every element, where there is no data
};

/// The epilogue is dynamic: its types and operations are read when the kernel runs, so a few kernels serve
/// every call.
struct EpilogueParams {
  Matrix c, scale_a, scale_b, out_scale, bias, residual;
  Matrix buffers[kNamedBuffers];
  i64 m, n;  ///< of c
  int activation;
  int is_gated;
};

struct ProductParams {
  Matrix a;                           ///< (M,K)
  Matrix b;                           ///< (N,K)
  Matrix group_scales, block_scales;  ///< of a and of b, with the K blocks as their columns
  i64 k;
  i64 split_depth;
  int is_block_scaled;
  int reads_in_place;  ///< tensors can describe both operands where they lie
  /// Under split-K, c is the planes of partial sums, one below the other.
  EpilogueParams epilogue;
};

struct ReduceParams {
  Matrix planes;
  i64 count;
  EpilogueParams epilogue;
};

}  // namespace matmux::m5
