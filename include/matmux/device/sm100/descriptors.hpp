// The descriptors of tcgen05.mma. PTX ISA, "TensorCore 5th Generation Family Instructions", "Matrix
// Descriptors".
#pragma once

#include "matmux/device/sm90_sm100/geometry.hpp"

namespace matmux::sm100 {

using namespace sm90_sm100;

/// One instruction multiplies this many bytes of K.
constexpr int kMmaBytes = 32;

/// Names an operand as TMA leaves it at `address`, in swizzled rows of 128 bytes. Those rows are its lines;
/// or, if it is transposed, they are its steps along K, in chunks of 64 lines.
MATMUX_FN constexpr u64 operand_descriptor(Layout layout, u32 address) {
  constexpr u64 eight_rows_apart = kSwizzleRows * kBlockBytes / 16;
  constexpr u64 version = 1;
  constexpr u64 swizzle_128 = 2;
  const u64 chunks_apart = layout == Layout::mn_major ? kChunkLines * kBlockBytes / 16 : 0;
  return (address & 0x3ffff) / 16 | chunks_apart << 16 | eight_rows_apart << 32 | version << 46 |
         swizzle_128 << 61;
}

/// What to add to that for each further instruction along K.
MATMUX_FN constexpr u32 descriptor_step(Layout layout) {
  return (layout == Layout::mn_major ? kMmaBytes / 2 * kBlockBytes : kMmaBytes) / 16;
}

/// For an FP32 sum of `height` lines of `rows` by `width` lines of `cols`. The instruction's kind gives the
/// size of the types.
MATMUX_FN constexpr u32 instruction_descriptor(Operand rows, Operand cols, int height, int width) {
  constexpr u32 sums_in_f32 = 1;
  const auto format = [](DType type) -> u32 {
    return type == DType::f32 ? 2 : type == DType::bf16 || type == DType::e5m2 ? 1 : 0;
  };
  return sums_in_f32 << 4 | format(rows.type) << 7 | format(cols.type) << 10 |
         u32{rows.layout == Layout::mn_major} << 15 | u32{cols.layout == Layout::mn_major} << 16 |
         u32(width / 8) << 17 | u32(height / 16) << 24;
}

}  // namespace matmux::sm100
