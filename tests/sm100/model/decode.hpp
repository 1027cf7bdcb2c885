// What the model reads out of tcgen05's descriptors. It shares nothing with the kernel's encoder.
#pragma once

#include "matmux/device/common/types.hpp"

namespace matmux::model {

MATMUX_FN constexpr u32 field(u64 word, int first, int width) { return word >> first & ((1U << width) - 1); }

/// Where a matrix lies in shared memory.
struct Matrix {
  u32 start, leading, stride;
  u32 log2_swizzle;  ///< of the bytes in a row of the pattern; 16 bytes is none
  bool is_known;

  MATMUX_FN constexpr explicit Matrix(u64 descriptor)
      : start(16 * field(descriptor, 0, 14)),
        leading(16 * field(descriptor, 16, 14)),
        stride(16 * field(descriptor, 32, 14)),
        log2_swizzle(descriptor >> 62 == 0 ? 4 : 8 - (descriptor >> 62)),
        // Version 1, with no base offset, absolute addresses or 32-byte atoms.
        is_known(field(descriptor, 46, 16) == 1 && (descriptor & 0xc000c000) == 0) {}

  /// Of element `k` of a line, in a matrix whose elements take `size` bytes.
  [[nodiscard]] MATMUX_FN constexpr u32 address(u32 line, u32 k, u32 size, bool is_transposed) const {
    const u32 swizzle = 1U << log2_swizzle;
    const u32 along = (is_transposed ? line : k) * size;  // the contiguous axis
    const u32 across = is_transposed ? k : line;
    const bool leads_along = swizzle > 16 || !is_transposed;
    const u32 plain = start + (along & (swizzle - 1)) +
                      (along >> log2_swizzle) * (leads_along ? leading : stride) + across % 8 * swizzle +
                      across / 8 * (leads_along ? stride : leading);
    return plain ^ (plain / 8 & (swizzle - 16));
  }
};

/// What an instruction multiplies. Its kind gives the `size` of an element.
struct Instruction {
  DType rows, cols;
  bool rows_are_transposed, cols_are_transposed;
  u32 height, width;
  bool is_known;

  MATMUX_FN constexpr Instruction(u32 descriptor, u32 size)
      : rows(type_of(field(descriptor, 7, 3), size)),
        cols(type_of(field(descriptor, 10, 3), size)),
        rows_are_transposed(field(descriptor, 15, 1) != 0),
        cols_are_transposed(field(descriptor, 16, 1) != 0),
        height(16 * field(descriptor, 24, 5)),
        width(8 * field(descriptor, 17, 6)),
        // A dense FP32 sum, with nothing negated or shifted, and only 16-bit operands transposed.
        is_known((descriptor & 0xe080607f) == 0x10 && rows != DType::i32 && cols != DType::i32 &&
                 (size == 2 ? rows == cols : !rows_are_transposed && !cols_are_transposed)) {}

  /// i32 stands for the rest.
  static MATMUX_FN constexpr DType type_of(u32 format, u32 size) {
    if (size == 4) return format == 2 ? DType::f32 : DType::i32;
    if (format > 1) return DType::i32;
    return size == 2 ? (format == 0 ? DType::f16 : DType::bf16) : (format == 0 ? DType::e4m3 : DType::e5m2);
  }
};

/// Of the element in the low bits.
MATMUX_FN float value_of(u32 bits, DType type) {
  switch (type) {
    case DType::e4m3: return to_float(E4m3{u8(bits)});
    case DType::e5m2: return to_float(E5m2{u8(bits)});
    case DType::f16: return to_float(F16{u16(bits)});
    case DType::bf16: return to_float(Bf16{u16(bits)});
    default: return __builtin_bit_cast(float, bits & 0xffffe000);
  }
}

}  // namespace matmux::model
