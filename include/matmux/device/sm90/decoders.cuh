// How a consumer turns a narrow b into wgmma's A fragments, in registers. There is one decoder for each
// format.
//
// A decoder serves one warp's 16 rows of a unit (see common/packing.hpp), in "chunks" of four wgmma steps:
//   load(unit, chunk)         reads from shared memory what decode() needs;
//   decode(chunk, fragments)  fills the four registers of each step.
// A fragment's registers are: row g and then row g + 8 at the lower K, and the same two at the upper K.
#pragma once

#include "matmux/device/common/hooks.hpp"
#include "matmux/device/sm90/wgmma.cuh"

namespace matmux::sm90 {

using Fragments = u32[4][4];

/// Where a warp's rows of a unit lie in shared memory.
struct UnitPlace {
  const u8* data;
  bool was_loaded;      ///< Otherwise it lies beyond N or K, and holds stale bytes or a repeat.
  Vec<2> block_scales;  ///< of rows g and g + 8, for a plain b that has them
  int matrix;           ///< of a batch of b's
};

/// Arithmetic on two 16-bit values in a register.
template <DType kType>
struct Pairs {
  using Value = Element<kType>;
  static constexpr bool is_bf16 = kType == DType::bf16;

#define MATMUX_PAIR_OP(name)                                                                    \
  static MATMUX_DEVICE u32 name(u32 x, u32 y) {                                                 \
    u32 result;                                                                                 \
    if constexpr (is_bf16) asm(#name ".rn.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(x), "r"(y)); \
    if constexpr (!is_bf16) asm(#name ".rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(x), "r"(y)); \
    return result;                                                                              \
  }
  MATMUX_PAIR_OP(sub)
  MATMUX_PAIR_OP(mul)
#undef MATMUX_PAIR_OP

  static MATMUX_DEVICE u32 fma(u32 x, u32 y, u32 z) {
    u32 result;
    if constexpr (is_bf16) asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(x), "r"(y), "r"(z));
    if constexpr (!is_bf16) asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(x), "r"(y), "r"(z));
    return result;
  }

  /// One half of `pair` in both. The instruction that uses the result does this for nothing.
  static MATMUX_DEVICE u32 both(u32 pair, int half) {
    u32 result;
    if (half == 0)
      asm("{ .reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {l, l}; }" : "=r"(result) : "r"(pair));
    if (half == 1)
      asm("{ .reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {h, h}; }" : "=r"(result) : "r"(pair));
    return result;
  }

  static MATMUX_DEVICE constexpr u32 power_of_two(int exponent) {
    return u32(exponent + Value::bias) * 0x10001 << Value::mantissa_bits;
  }

  /// The least power of two whose last place is 1. A small integer in its mantissa is added to it.
  static constexpr u32 kIntegerBase = u32(Value::mantissa_bits + Value::bias) * 0x10001
                                      << Value::mantissa_bits;
};

/// (x & mask) | rest, as one instruction. The compiler uses two where both are constants.
MATMUX_DEVICE u32 lop3_and_or(u32 x, u32 mask, u32 rest) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(x), "r"(mask), "r"(rest));
  return result;
}

/// Bytes 2 * index and 2 * index + 1 of `words`, each in the low byte of a half.
template <class Words>
MATMUX_DEVICE u32 byte_pair(const Words& words, int index) {
  return __byte_perm(words[index / 2], 0, index % 2 == 0 ? 0x5150 : 0x5352);
}

/// A thread's `kBytes` of a table that has as many for each of the rows 0 to 7.
template <int kBytes>
struct RowBytes {
  static constexpr int kWords = ceil_div(kBytes, 4);
  u32 words[kWords];

  MATMUX_DEVICE void load(const u8* table) {
    const u8* own = table + lane() / 4 * kBytes;
    if constexpr (kBytes == 2) {
      words[0] = *reinterpret_cast<const u16*>(own);
    } else {
      constexpr int run = min(kWords, 4);
#pragma unroll
      for (int i = 0; i < kWords; ++i)
        words[i] = reinterpret_cast<const Vec<run, u32>*>(own)[i / run][i % run];
    }
  }
  MATMUX_DEVICE u32 operator[](int i) const { return words[i]; }
};

/// A thread's 16 bytes of a plane, for a 16-bit product. Of codes, word r feeds register r of a half's
/// fragments.
MATMUX_DEVICE Vec<4, u32> load_slot(const u8* plane) {
  return *reinterpret_cast<const Vec<4, u32>*>(plane + slot_offset(lane() / 4, lane() % 4));
}

template <Packing P>
MATMUX_DEVICE const u8* half_of(UnitPlace unit, int half) {
  constexpr int first = P.half_offset(0), second = P.half_offset(1);
  return unit.data + (half == 0 ? first : second);
}

/// The INT4 scales of rows g and g + 8 at one place along K, times `factor`.
template <DType kScale, class Words>
MATMUX_DEVICE Vec<2> int4_scales(const Words& words, int index, float factor) {
  if constexpr (kScale == DType::f32) {
    return {{__uint_as_float(words[2 * index]) * factor, __uint_as_float(words[2 * index + 1]) * factor}};
  } else {
    using Scale = Element<kScale>;
    return {{to_float(Scale{u16(words[index])}) * factor, to_float(Scale{u16(words[index] >> 16)}) * factor}};
  }
}

/// (code - zero) * scale, rounded once. A mask leaves a pair of codes in bits 0 to 3 or 4 to 7 of each half,
/// so a word needs only one shift for its four pairs.
///
/// In BF16 those bits are a subnormal number: the code times 2^-133 or 2^-129, which a larger scale makes up
/// for. With the usual zero point of 8, zero * scale is exact, and one FMA gives the weight. FP16 lacks that
/// range, so there the code goes into the mantissa of 1024, and an FMA leaves the exact difference. A scale
/// with more bits than kType has is split in two parts.
template <Packing P, DType kType>
class Int4Decoder {
 public:
  MATMUX_DEVICE explicit Int4Decoder(const PackedMatrix& b)
      : factor_(b.factor), offset_factor_(pack<Value>(-8 * factor_, -8 * factor_)) {}

  MATMUX_DEVICE void load(UnitPlace unit, int chunk) {
    codes_ = load_slot(half_of<P>(unit, chunk));
    if (chunk > 0) return;
    scales_.load(unit.data);
    if constexpr (P.has_zeros) zeros_.load(unit.data + kZerosOffset);
  }

  MATMUX_DEVICE void decode(int chunk, Fragments& fragments) const {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const int index = (chunk * 4 + step) * 16 / P.scale_depth;
      const bool is_high = step % 2 == 1;
      const u32 mask = is_high ? 0x00f000f0 : 0x000f000f;
      const u32 zeros = P.has_zeros ? byte_pair(zeros_, index) : 0x00080008;
      const Scales scales = scales_at(index, is_high);
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const auto own = [&](u32 pair) { return X::both(pair, r % 2); };
        const u32 word = codes_[r] >> step / 2 * 8;
        if constexpr (kTakesOneFma) {
          fragments[step][r] = X::fma(word & mask, own(scales.upper), own(scales.lower));
        } else {
          const u32 value =
              X::is_bf16 ? X::sub(word & mask, own(zeros << is_high * 4))
              : is_high  ? X::fma(lop3_and_or(word, mask, X::kIntegerBase), X::power_of_two(-4),
                                  own(kMinus64 + (zeros << 4)))
                         : X::sub(lop3_and_or(word, mask, X::kIntegerBase), own(X::kIntegerBase + zeros));
          fragments[step][r] = kSplitsScale
                                   ? X::fma(value, own(scales.upper), X::mul(value, own(scales.lower)))
                                   : X::mul(value, own(scales.upper));
        }
      }
    }
  }

 private:
  using X = Pairs<kType>;
  using Value = Element<kType>;
  static constexpr bool kSplitsScale = P.scale_type != kType && P.scale_type != DType::bf16;
  static constexpr bool kTakesOneFma = X::is_bf16 && !kSplitsScale && !P.has_zeros;
  static constexpr int kZerosOffset = P.extras_offset();
  static constexpr u32 kMinus64 = 0xd400d400;  ///< in FP16, whose last place there is 1/16

  /// Of rows g and g + 8. `lower` is what `upper` lacks of the scale, or for the one FMA it is -8 times the
  /// scale.
  struct Scales {
    u32 upper, lower;
  };

  MATMUX_DEVICE Scales scales_at(int index, bool is_high) const {
    const auto for_subnormals = [&](u32 times_2_to_129) {
      return is_high ? times_2_to_129 : X::mul(times_2_to_129, X::power_of_two(4));
    };
    if constexpr (X::is_bf16 && !kSplitsScale) {
      const u32 offset = X::mul(scales_[index], offset_factor_);
      return {for_subnormals(X::mul(offset, X::power_of_two(126) | 0x80008000)), offset};
    } else {
      Vec<2> scales = int4_scales<P.scale_type>(scales_, index, factor_ * (X::is_bf16 ? 0x1p64F : 1));
      if constexpr (X::is_bf16) scales = {{scales[0] * 0x1p65F, scales[1] * 0x1p65F}};
      const u32 upper = pack<Value>(scales[0], scales[1]);
      const u32 lower =
          pack<Value>(scales[0] - to_float(Value{u16(upper)}), scales[1] - to_float(Value{u16(upper >> 16)}));
      return X::is_bf16 ? Scales{for_subnormals(upper), for_subnormals(lower)} : Scales{upper, lower};
    }
  }

  float factor_;
  u32 offset_factor_;
  Vec<4, u32> codes_;
  RowBytes<2 * P.scales_per_row() * size_of(P.scale_type)> scales_;
  RowBytes<2 * P.scales_per_row()> zeros_;
};

/// code - zero, in E4M3. That type's bytes 0 to 15 are those integers times 2^-9, so a difference is its
/// magnitude and a sign bit. The scale is applied to the FP32 sums, when the consumer promotes them.
template <Packing P>
class Int4ToFp8Decoder {
 public:
  MATMUX_DEVICE explicit Int4ToFp8Decoder(const PackedMatrix& b) : factor_(b.factor * 512) {}

  MATMUX_DEVICE void load(UnitPlace unit, int /*chunk*/) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      codes_[i / 2][i % 2] = *reinterpret_cast<const Vec<2, u32>*>(
          half_of<P>(unit, i / 2) + word_offset(lane() / 4, lane() % 4 * 2 + i % 2));
    scales_.load(unit.data);
    if constexpr (P.has_zeros) zeros_.load(unit.data + kZerosOffset);
  }

  MATMUX_DEVICE void decode(int /*chunk*/, Fragments& fragments) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int step = i / 2, row = i % 2;
      const u32 zero = P.has_zeros ? __byte_perm(zeros_[0], 0, row * 0x1111) : 0x08080808;
      const u32 neighbours =
          __byte_perm(codes_[step / 2][0][row], codes_[step / 2][1][row], step % 2 == 0 ? 0x6420 : 0x7531);
#pragma unroll
      for (int upper = 0; upper < 2; ++upper) {
        const u32 codes = neighbours >> 4 * upper & 0x0f0f0f0f;
        u32 magnitudes;
        asm("vabsdiff4.u32.u32.u32 %0, %1, %2, %3;" : "=r"(magnitudes) : "r"(codes), "r"(zero), "r"(0));
        fragments[step][2 * upper + row] = lop3_and_or(zero + 0x7f7f7f7f - codes, 0x80808080, magnitudes);
      }
    }
  }

  MATMUX_DEVICE Vec<2> row_scales() const { return int4_scales<P.scale_type>(scales_, 0, factor_); }

 private:
  static constexpr int kZerosOffset = P.extras_offset();

  float factor_;
  Vec<2, u32> codes_[2][2];  ///< by half and by pair, for both rows
  RowBytes<2 * size_of(P.scale_type)> scales_;
  RowBytes<2> zeros_;
};

/// MXFP4 and NVFP4. A code's bits, placed at the bottom of the exponent, are its value over 2^(bias - 1). One
/// exact multiplication undoes that and applies the scale.
template <Packing P, DType kType>
class Fp4Decoder {
 public:
  MATMUX_DEVICE explicit Fp4Decoder(const PackedMatrix& b)
      : factor_(b.factor * detail::power_of_two(Value::bias - 1)), factors_(pack<Value>(factor_, factor_)) {}

  MATMUX_DEVICE void load(UnitPlace unit, int chunk) {
    codes_ = load_slot(half_of<P>(unit, chunk));
    if (chunk > 0) return;
    scales_.load(unit.data);
  }

  MATMUX_DEVICE void decode(int chunk, Fragments& fragments) const {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const u32 scales = multipliers(byte_pair(scales_, (chunk * 4 + step) * 16 / P.scale_depth));
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        u32 bits = fp4::pair_from(codes_[r], step);
        if constexpr (!X::is_bf16)
          bits = (bits | bits << 3) & 0x8e008e00;  // FP16's exponent is three bits shorter.
        fragments[step][r] = X::mul(bits, X::both(scales, r % 2));
      }
    }
  }

 private:
  using X = Pairs<kType>;
  using Value = Element<kType>;

  /// Two scale bytes, times `factor_`.
  MATMUX_DEVICE u32 multipliers(u32 bytes) const {
    if constexpr (P.format == Format::nvfp4) {
      // An E4M3's bits are placed as the codes' are, and two steps make up for that without an overflow.
      const u32 placed = bytes << (Value::mantissa_bits - E4m3::mantissa_bits);
      return X::mul(X::mul(placed, X::power_of_two(Value::bias - E4m3::bias)), factors_);
    } else if constexpr (X::is_bf16) {
      return X::mul(bytes << 7, factors_);
    } else {
      return pack<F16>(__uint_as_float(bytes << 23) * factor_, __uint_as_float(bytes >> 16 << 23) * factor_);
    }
  }

  float factor_;
  u32 factors_;
  Vec<4, u32> codes_;
  RowBytes<2 * P.scales_per_row()> scales_;
};

/// Lossless BF16. The high bytes are rebuilt and patched with the unit's exceptions, and then joined with the
/// low.
template <Packing P>
class LosslessDecoder {
 public:
  MATMUX_DEVICE explicit LosslessDecoder(const PackedMatrix& b) : b_(b) {}

  MATMUX_DEVICE void load(UnitPlace unit, int chunk) {
    codes_ = load_slot(half_of<P>(unit, chunk));
    low_[0] = load_slot(half_of<P>(unit, chunk) + kPlaneBytes);
    low_[1] = load_slot(half_of<P>(unit, chunk) + 2 * kPlaneBytes);
    if (chunk > 0) return;
    bases_.load(unit.data);
    exceptions_ = reinterpret_cast<const u32*>(unit.data + kExceptionsOffset);
    first_two_ = *reinterpret_cast<const Vec<2, u32>*>(exceptions_);
    was_loaded_ = unit.was_loaded;
    matrix_ = unit.matrix;
  }

  MATMUX_DEVICE void decode(int chunk, Fragments& fragments) const {
    u32 high[8];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      high[i] = lossless::high_bytes(codes_[i / 2], i % 2, bases_[0] >> i / 2 % 2 * 8 & 0xff);
    const auto patch = [&](u32 place, u32 bits) {
      const u32 own = place - lane() * 16 - chunk * 8;
#pragma unroll
      for (u32 i = 0; i < 8; ++i) high[i] ^= own == i ? bits : 0;
    };
    // A quarter of real units have one exception, and few have more. Reading the list here would wait for the
    // wgmma that is running, so a lone exception comes from a register.
    if (was_loaded_ && first_two_[0] != 0) {
      if (first_two_[1] == 0) {
        lossless::apply(first_two_[0], patch);
      } else {
        lossless::for_each_exception(exceptions_, b_.matrix(matrix_).tail(), patch);
      }
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int step = i / 4, r = i % 4;
      fragments[step][r] = __byte_perm(low_[r / 2][r % 2 * 2 + step / 2], high[r * 2 + step / 2],
                                       step % 2 == 0 ? 0x5140 : 0x7362);
    }
  }

 private:
  static constexpr int kExceptionsOffset = P.extras_offset();

  const PackedMatrix& b_;
  Vec<4, u32> codes_, low_[2];
  RowBytes<2> bases_;
  const u32* exceptions_;
  Vec<2, u32> first_two_;  ///< of them
  bool was_loaded_;
  int matrix_;
};

/// A plain FP8 or INT8 weight, which TMA has left in swizzled rows of 128 bytes. Its values are exact in
/// kType. A block scale multiplies them in FP32, so that they are rounded once.
template <DType kStored, DType kType, bool kBlockScaled>
class ByteDecoder {
 public:
  MATMUX_DEVICE explicit ByteDecoder(const PackedMatrix& /*none*/) {}

  MATMUX_DEVICE void load(UnitPlace unit, int chunk) {
    // The swizzle is an XOR on the whole address, so that no register has to hold each step's offset.
    const u32 first = shared_address(unit.data) + lane() / 4 * (kBlockBytes + 16) + lane() % 4 * 2;
    scales_ = unit.block_scales;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const u32 step = chunk * 4 + i / 4, r = i % 4;
      pairs_[i] = *static_cast<const u16*>(
          __cvta_shared_to_generic((first ^ step * 16) + r % 2 * 8 * kBlockBytes + r / 2 * 8));
    }
  }

  MATMUX_DEVICE void decode(int /*chunk*/, Fragments& fragments) const {
#pragma unroll
    for (int i = 0; i < 16; ++i)
      fragments[i / 4][i % 4] = kBlockScaled ? scaled(pairs_[i], scales_[i % 2]) : widen(pairs_[i]);
  }

  static MATMUX_DEVICE u32 widen(u32 bytes) {
    using X = Pairs<kType>;
    if constexpr (kStored == DType::i8) {
      // A two's complement byte is its low seven bits less its top one, and both fit even BF16's mantissa.
      const u32 spread = __byte_perm(bytes, 0, 0x4140);
      return X::sub(lop3_and_or(spread, 0x007f007f, X::kIntegerBase),
                    lop3_and_or(spread, 0x00800080, X::kIntegerBase));
    } else {
      const u32 halves = widen_pair<Element<kStored>>(bytes);
      return X::is_bf16 ? pack<Bf16>(to_float(F16{u16(halves)}), to_float(F16{u16(halves >> 16)})) : halves;
    }
  }

 private:
  static MATMUX_DEVICE u32 scaled(u32 bytes, float scale) {
    const u32 halves = ByteDecoder<kStored, DType::f16, false>::widen(bytes);
    return pack<Element<kType>>(to_float(F16{u16(halves)}) * scale, to_float(F16{u16(halves >> 16)}) * scale);
  }

  u32 pairs_[16];
  Vec<2> scales_;
};

// clang-format off
template <Mainloop L, Packing P = L.b.packing>
using DecoderOf = conditional_t<P.format == Format::plain, ByteDecoder<L.b.type, L.a.type, L.b.block_scaled>,
                  conditional_t<P.format == Format::lossless, LosslessDecoder<P>,
                  conditional_t<P.format != Format::int4, Fp4Decoder<P, L.a.type>,
                  conditional_t<L.a.type == DType::e4m3, Int4ToFp8Decoder<P>, Int4Decoder<P, L.a.type>>>>>;
// clang-format on

}  // namespace matmux::sm90
