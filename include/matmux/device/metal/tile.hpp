// One tile's product, on matmul2d. It keeps to the calls that are known to work on M5: inline tensors, a
// dynamic K, one float cooperative destination, run() and store().
#pragma once

#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>

#include <metal_tensor>

#include "matmux/device/metal/matrix.hpp"

namespace matmux::m5 {

/// Extents and strides list the contiguous dimension first.
using Extents = metal::dextents<int, 2>;
using Strides = metal::array<int, 2>;

/// A tile's part of the product, clipped to the matrices. `col` counts b's columns.
struct Region {
  i64 row, col;
  int rows, cols;
  i64 first_k, end_k;
};

MATMUX_FN void barrier() { metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup); }

/// All threads of a threadgroup call multiply() together.
template <class T, int kRows, int kCols, bool kBIsNByK, bool kRelaxed>
struct Tile {
  static MATMUX_CONSTANT int rows = kRows;
  static MATMUX_CONSTANT int cols = kCols;
  static MATMUX_CONSTANT int step = kStepBytes / int(sizeof(T));

  /// Leaves the sums in `memory`, row by row, for any thread to read.
  static void multiply(constant ProductParams& p, Region region, threadgroup float* memory, int lane) {
    if (p.reads_in_place)
      multiply_in_place(p, region, memory);
    else
      multiply_staged(p, region, memory, lane);
    barrier();
  }

 private:
  // A static K would read past the end of a ragged one.
  template <bool kTransposeRight>
  using Matmul =
      mpp::tensor_ops::matmul2d<mpp::tensor_ops::matmul2d_descriptor(
                                    kRows, kCols, static_cast<int>(metal::dynamic_extent), false,
                                    kTransposeRight, kRelaxed,
                                    mpp::tensor_ops::matmul2d_descriptor::mode::multiply_accumulate),
                                metal::execution_simdgroups<kSimdGroups>>;

  /// A tensor's own offsets have 32 bits, so each step gets new tensors, and nothing is sliced.
  static void multiply_in_place(constant ProductParams& p, Region region, threadgroup float* memory) {
    using Operand = metal::tensor<device T, Extents, metal::tensor_inline>;
    const int a_pitch = int(p.a.row_stride);
    const int b_pitch = int(kBIsNByK ? p.b.row_stride : p.b.col_stride);
    Matmul<kBIsNByK> matmul;
    auto sums = matmul.template get_destination_cooperative_tensor<Operand, Operand, float>();
    clear(sums);
    for (i64 k = region.first_k; k < region.end_k; k += step) {
      const int depth = int(min<i64>(step, region.end_k - k));
      const Extents b_extents = kBIsNByK ? Extents(depth, region.cols) : Extents(region.cols, depth);
      Operand a(at<T>(p.a, region.row, k), Extents(depth, region.rows), Strides({1, a_pitch}));
      Operand b(at<T>(p.b, region.col, k), b_extents, Strides({1, b_pitch}));
      matmul.run(a, b, sums);
    }
    store(sums, memory);
  }

  /// For any strides: each step passes through threadgroup memory.
  static void multiply_staged(constant ProductParams& p, Region region, threadgroup float* memory, int lane) {
    using Operand = metal::tensor<threadgroup T, Extents, metal::tensor_inline>;
    threadgroup T* a_stage = reinterpret_cast<threadgroup T*>(memory);
    threadgroup T* b_stage = a_stage + kRows * step;
    Operand a(a_stage, Extents(int(step), kRows));
    Operand b(b_stage, Extents(int(step), kCols));
    Matmul<true> matmul;
    auto sums = matmul.template get_destination_cooperative_tensor<Operand, Operand, float>();
    clear(sums);
    for (i64 k = region.first_k; k < region.end_k; k += step) {
      const int depth = int(min<i64>(step, region.end_k - k));
      gather<kRows>(a_stage, p.a, region.row, region.rows, k, depth, lane);
      gather<kCols>(b_stage, p.b, region.col, region.cols, k, depth, lane);
      barrier();
      matmul.run(a, b, sums);
      barrier();
    }
    store(sums, memory);
  }

  /// Pads with zeros.
  template <int kLines>
  static void gather(threadgroup T* stage, constant Matrix& from, i64 first, int lines, i64 k, int depth,
                     int lane) {
    for (int i = lane; i < kLines * step; i += kThreads) {
      const bool is_inside = i / step < lines && i % step < depth;
      stage[i] = is_inside ? *at<T>(from, first + i / step, k + i % step) : T(0.0F);
    }
  }

  template <class Sums>
  static void clear(thread Sums& sums) {
#pragma clang loop unroll(full)
    for (u16 i = 0; i < sums.get_capacity(); ++i) {
      if (sums.is_valid_element(i)) sums[i] = 0;
    }
  }

  /// Apple does not specify which thread holds which sum of a cooperative tensor, so the sums pass through
  /// threadgroup memory.
  template <class Sums>
  static void store(thread Sums& sums, threadgroup float* memory) {
    metal::tensor<threadgroup float, Extents, metal::tensor_inline> tile(memory, Extents(kCols, kRows));
    sums.store(tile);
  }
};

}  // namespace matmux::m5
