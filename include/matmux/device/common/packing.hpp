// The layout of a packed weight, which is the same on every device.
//
// The (N,K) weight is cut into units of 16 rows by 128 of K, which is one warp's share of so much K. A unit
// holds a header, with its scales and zero points, and then the codes of its two halves of 64. So one
// contiguous copy brings all that a tile needs of 128 of K. Units are ordered along N first, then along K,
// and the last ones along K lack their second half if K ends before it. After them comes the "tail": NVFP4's
// global scale for each row, or the exceptions that did not fit into the headers of a lossless weight.
//
// The codes are in the order of the matrix instructions' A fragments. Of each step of 16 along K, a thread
// needs two "pairs" of neighbours, for row g and for row g + 8. A 32-bit word holds one pair of one row from
// each of a half's four steps, so a thread finds its codes of a half in 16 bytes.
#pragma once

#include "matmux/device/common/types.hpp"

namespace matmux {

enum class Format : u8 { plain, int4, mxfp4, nvfp4, lossless };

constexpr int kUnitRows = 16;
constexpr int kUnitDepth = 128;
constexpr int kHalfDepth = kUnitDepth / 2;
constexpr int kPairs = 8;         ///< in 16 of K
constexpr int kPlaneBytes = 512;  ///< four bits for each weight of a half
constexpr int kInlineExceptions = 3;

/// What a kernel must know of a packed weight when it is compiled.
struct Packing {
  Format format = Format::plain;
  /// Each row of a unit has a scale for every so many of K. A longer group repeats its scale.
  u8 scale_depth = kUnitDepth;
  /// i8 stands for a plain byte: MXFP4's exponent, or the base of a lossless row's exponents.
  DType scale_type = DType::i8;
  bool has_zeros = false;

  [[nodiscard]] MATMUX_FN constexpr bool is_packed() const { return format != Format::plain; }
  [[nodiscard]] MATMUX_FN constexpr int scales_per_row() const { return kUnitDepth / scale_depth; }

  /// A header starts with the scales. Here follow the zero points, or a lossless unit's exceptions.
  [[nodiscard]] MATMUX_FN constexpr int extras_offset() const {
    return kUnitRows * scales_per_row() * size_of(scale_type);
  }
  [[nodiscard]] MATMUX_FN constexpr int header_bytes() const {
    if (format == Format::lossless) return extras_offset() + 4 * (kInlineExceptions + 1);
    return extras_offset() + (has_zeros ? kUnitRows * scales_per_row() : 0);
  }
  /// A lossless half has two planes of low bytes after its codes.
  [[nodiscard]] MATMUX_FN constexpr int half_offset(int half) const {
    return header_bytes() + half * (format == Format::lossless ? 3 : 1) * kPlaneBytes;
  }
  [[nodiscard]] MATMUX_FN constexpr int unit_bytes() const { return half_offset(2); }

  /// Which of a unit's scales, or zero points, belongs to `row` at `k`. Those of rows g and g + 8 are
  /// neighbours.
  [[nodiscard]] MATMUX_FN constexpr int scale_index(int row, int k) const {
    return (row % 8 * scales_per_row() + k / scale_depth) * 2 + row / 8;
  }

  constexpr bool operator==(const Packing&) const = default;
};

/// Where in a plane the 16 bytes lie that hold pairs `pair % 4` and `pair % 4 + 4` of rows `row % 8` and `row
/// % 8 + 8`. For an FP8 product a thread reads neighbouring pairs instead, and the XOR keeps that free of
/// bank conflicts.
MATMUX_FN constexpr int slot_offset(int row, int pair) {
  return (row % 8 * 4 + (pair % 4 ^ row / 2 % 2)) * 16;
}

// Offsets in a half: of a word of codes, and of the low bytes of a lossless word's eight weights.
MATMUX_FN constexpr int word_offset(int row, int pair) {
  return slot_offset(row, pair) + pair / 4 * 8 + row / 8 * 4;
}
MATMUX_FN constexpr int low_bytes_offset(int row, int pair) {
  return (1 + pair / 4) * kPlaneBytes + slot_offset(row, pair) + row / 8 * 8;
}

/// Where in its unit's K the `i`th of a word's eight weights lies.
MATMUX_FN constexpr int k_in_unit(int pair, int half, int i) {
  return half * kHalfDepth + i / 2 * 16 + pair * 2 + i % 2;
}

MATMUX_FN constexpr u32 rotate_right(u32 word, int bits) {
  return bits == 0 ? word : word >> bits | word << (32 - bits);
}
MATMUX_FN constexpr u32 rotate_left(u32 word, int bits) { return rotate_right(word, (32 - bits) % 32); }

/// A word of INT4 codes has each pair in the same nibble of its two halves, so one mask takes a pair out.
MATMUX_FN constexpr int int4_shift(int i) { return i / 2 * 4 + i % 2 * 16; }

/// An E2M1 code in a BF16's sign, lowest two exponent bits and first mantissa bit is that code's value times
/// 2^-126. A word of FP4 codes interlocks four such pairs, so that a rotation and a mask take one out. No
/// four rotations of those bits fit together, so the last pair has its upper exponent bit in another place.
namespace fp4 {

constexpr u32 kBits = 0x81c081c0;
constexpr u32 kUpperExponent = 0x01000100;
constexpr int kUpperExponentRotation = 6;
MATMUX_FN constexpr int rotation(int step) { return step == 0 ? 0 : step == 1 ? 4 : step == 2 ? 10 : 14; }

MATMUX_FN constexpr u32 pair_from(u32 word, int step) {
  if (step < 3) return rotate_right(word, rotation(step)) & kBits;
  return (rotate_right(word, rotation(step)) & kBits & ~kUpperExponent) |
         (rotate_right(word, kUpperExponentRotation) & kUpperExponent);
}

MATMUX_FN constexpr u32 placed(u32 code, int i) {
  const u32 bits = ((code & 7) << 6 | (code & 8) << 12) << i % 2 * 16;
  if (i / 2 < 3) return rotate_left(bits, rotation(i / 2));
  return rotate_left(bits & ~kUpperExponent, rotation(3)) |
         rotate_left(bits & kUpperExponent, kUpperExponentRotation);
}

MATMUX_FN constexpr u32 code_from(u32 word, int i) {
  const u32 bits = pair_from(word, i / 2) >> i % 2 * 16;
  return (bits >> 6 & 7) | (bits >> 12 & 8);
}

MATMUX_FN constexpr float value_of(u32 code) {
  constexpr u32 doubled_magnitudes = 0xc8643210;
  return float(doubled_magnitudes >> (code & 7) * 4 & 15) * ((code & 8) != 0 ? -0.5F : 0.5F);
}

}  // namespace fp4

/// A lossless weight keeps each BF16's low byte as it is. Its high byte is the sign and seven exponent bits,
/// and the code holds the sign and a 3-bit offset from the base of that row in the unit: a window of 16
/// exponents. A weight outside the window is an exception, which says what to XOR its high byte with.
namespace lossless {

constexpr u32 kBits = 0x87878787;

/// The high bytes of a word's first or last four weights, before exceptions.
MATMUX_FN constexpr u32 high_bytes(u32 word, int four, u32 base) {
  return (rotate_left(word, 4 * four) & kBits) + base * 0x01010101;
}

/// Names four high bytes among a unit's. The low four bits count a thread's registers, and the others its
/// lane.
MATMUX_FN constexpr u32 place_of(int row, int pair, int half, int four) {
  return u32((row % 8 * 4 + pair % 4) * 16 + ((half * 2 + pair / 4) * 2 + row / 8) * 2 + four);
}

MATMUX_FN constexpr u32 exception(u32 place, int byte, u32 difference) {
  return place << 10 | u32(byte) << 8 | difference;
}

/// A unit's list of exceptions ends with a zero. An entry with this bit continues it at that word of the
/// tail.
constexpr u32 kLink = 1U << 31;

/// Calls `patch(place, bits)`, with the bits to XOR into the high bytes at that place.
template <class Patch>
MATMUX_FN void apply(u32 exception, const Patch& patch) {
  patch(exception >> 10, (exception & 0xff) << (exception >> 5 & 24));
}

template <class Patch>
MATMUX_FN void for_each_exception(const u32* list, const u32* tail, const Patch& patch) {
  for (u32 entry = *list; entry != 0; entry = *++list) {
    if ((entry & kLink) != 0) {
      list = tail + (entry & ~kLink);
      entry = *list;
    }
    apply(entry, patch);
  }
}

}  // namespace lossless

/// A stored scale, exactly.
MATMUX_FN float scale_at(const void* address, DType type) {
  if (type == DType::f32) return *static_cast<const float*>(address);
  if (type == DType::bf16) return to_float(*static_cast<const Bf16*>(address));
  if (type == DType::f16) return to_float(*static_cast<const F16*>(address));
  if (type == DType::e4m3) return to_float(*static_cast<const E4m3*>(address));
  const u32 exponent = *static_cast<const u8*>(address);  // E8M0, whose least value is subnormal in FP32
  return detail::float_of(exponent == 0 ? 1U << 22 : exponent << 23);
}

/// One (N,K) matrix of units.
struct PackedMatrix {
  const u8* data;
  i64 depth_stride;  ///< the bytes from a unit to the next one along K
  i64 tail_offset;
  int depth;            ///< the units along K
  int last_unit_bytes;  ///< of each of the last ones
  /// A power of two that kernels multiply the weights by, to bring them into the range of the type that they
  /// decode to. The epilogue undoes it.
  float factor = 1;
  i64 batch_stride = 0;

  [[nodiscard]] MATMUX_FN PackedMatrix matrix(i64 index) const {
    PackedMatrix one = *this;
    one.data += index * batch_stride;
    return one;
  }

  static MATMUX_FN PackedMatrix at(const void* data, const Packing& packing, i64 n, i64 k) {
    const i64 across = ceil_div(n, kUnitRows), stride = across * packing.unit_bytes();
    const int depth = int(ceil_div(k, kUnitDepth));
    const int last_bytes = packing.half_offset(2 - int(ceil_div(k, kHalfDepth) % 2));
    return {static_cast<const u8*>(data), stride, (depth - 1) * stride + across * last_bytes, depth,
            last_bytes};
  }

  [[nodiscard]] MATMUX_FN i64 unit_offset(const Packing& packing, i64 n, i64 k) const {
    const bool is_last = k / kUnitDepth == depth - 1;
    return k / kUnitDepth * depth_stride + n / kUnitRows * (is_last ? last_unit_bytes : packing.unit_bytes());
  }
  [[nodiscard]] MATMUX_FN const u32* tail() const { return reinterpret_cast<const u32*>(data + tail_offset); }

  /// The weights of one word, times `factor` and without NVFP4's global scale. They are those of row `n` at
  /// k_in_unit(pair, half, i), in the half that starts at `k`.
  MATMUX_FN void decode(const Packing& packing, i64 n, i64 k, int pair, float (&weights)[8]) const {
    const u8* unit = data + unit_offset(packing, n, k);
    const int row = int(n % kUnitRows), half = int(k / kHalfDepth % 2);
    const u8* planes = unit + packing.half_offset(half);
    const u32 word = *reinterpret_cast<const u32*>(planes + word_offset(row, pair));
    if (packing.format == Format::lossless) {
      const u32 base = unit[packing.scale_index(row, 0)];
      u32 first = lossless::high_bytes(word, 0, base), last = lossless::high_bytes(word, 1, base);
      lossless::for_each_exception(reinterpret_cast<const u32*>(unit + packing.extras_offset()), tail(),
                                   [&](u32 place, u32 bits) {
                                     first ^= place == lossless::place_of(row, pair, half, 0) ? bits : 0;
                                     last ^= place == lossless::place_of(row, pair, half, 1) ? bits : 0;
                                   });
      const u64 low = *reinterpret_cast<const u64*>(planes + low_bytes_offset(row, pair));
      for (int i = 0; i < 8; ++i)
        weights[i] =
            detail::float_of((i < 4 ? first : last) >> i % 4 * 8 << 24 | u32(u8(low >> i * 8)) << 16);
      return;
    }
    for (int i = 0; i < 8; ++i) {
      const int index = packing.scale_index(row, k_in_unit(0, half, i));
      const float scale = scale_at(unit + i64{index} * size_of(packing.scale_type), packing.scale_type);
      const int zero = packing.has_zeros ? unit[packing.extras_offset() + index] : 8;
      const float value = packing.format == Format::int4 ? float(int(word >> int4_shift(i) & 15) - zero)
                                                         : fp4::value_of(fp4::code_from(word, i));
      weights[i] = value * (scale * factor);
    }
  }
};

}  // namespace matmux
