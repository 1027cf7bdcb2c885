// The narrow floating-point types, and their conversions to and from FP32.
#pragma once

#include "matmux/device/common/base.hpp"

namespace matmux {

/// FNUZ formats have no infinity and no -0, whose code is their only NaN, and their bias is greater by one.
template <class Bits, int kExponent, int kMantissa, bool kFnuz = false>
struct Minifloat {
  static constexpr bool is_fnuz = kFnuz;
  static constexpr int exponent_bits = kExponent;
  static constexpr int mantissa_bits = kMantissa;
  static constexpr int bias = (1 << (kExponent - 1)) - (kFnuz ? 0 : 1);
  static constexpr u32 sign = 1U << (kExponent + kMantissa);
  static constexpr u32 nan = kFnuz ? sign : sign - 1;
  // e4m3 has no infinity: all of its top binade but the NaN holds numbers.
  static constexpr bool has_infinity = kExponent > 4 && !kFnuz;
  static constexpr u32 largest = has_infinity ? nan - (1U << kMantissa) : nan - 1;

  Bits bits;
};

using E4m3 = Minifloat<u8, 4, 3>;
using E5m2 = Minifloat<u8, 5, 2>;
using E4m3Fnuz = Minifloat<u8, 4, 3, true>;
using E5m2Fnuz = Minifloat<u8, 5, 2, true>;
using F16 = Minifloat<u16, 5, 10>;
using Bf16 = Minifloat<u16, 8, 7>;

namespace detail {

constexpr u32 kFloatInfinity = 0x7f800000;
constexpr u32 kFloatNan = 0x7fc00000;

MATMUX_FN constexpr float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }
MATMUX_FN constexpr u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
MATMUX_FN constexpr float power_of_two(int exponent) { return float_of(u32(exponent + 127) << 23); }

}  // namespace detail

MATMUX_FN constexpr float to_float(float value) { return value; }
MATMUX_FN constexpr float to_float(int value) { return static_cast<float>(value); }

/// Exact.
template <class Bits, int kExponent, int kMantissa, bool kFnuz>
MATMUX_FN float to_float(Minifloat<Bits, kExponent, kMantissa, kFnuz> value) {
  using T = decltype(value);
  using namespace detail;
#ifdef __CUDA_ARCH__
  if constexpr (is_same_v<T, F16>) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
  }
#endif
  if constexpr (kExponent == 8) return float_of(u32{value.bits} << 16);
  if (kFnuz && value.bits == T::nan) return float_of(kFloatNan);
  const u32 code = value.bits & (T::sign - 1);
  u32 magnitude = (code << (23 - kMantissa)) + (u32(127 - T::bias) << 23);
  if (code >> kMantissa == 0) magnitude = bits_of(float(code) * power_of_two(1 - T::bias - kMantissa));
  if (code > T::largest) magnitude = T::has_infinity && code == T::largest + 1 ? kFloatInfinity : kFloatNan;
  return float_of(magnitude | ((value.bits & T::sign) != 0 ? 1U << 31 : 0));
}

#ifdef __CUDACC__
/// Two values rounded to a 16-bit type, or from sm_89 on to FP8, the first in the low bits.
template <class To>
MATMUX_DEVICE u32 pack(float first, float second) {
  conditional_t<sizeof(To) == 2, u32, u16> pair;
  if constexpr (is_same_v<To, Bf16>)
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  if constexpr (is_same_v<To, F16>)
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  if constexpr (is_same_v<To, E4m3>)
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  if constexpr (is_same_v<To, E5m2>)
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  return pair;
}

/// The two FP8 values in the low half of `bytes`, as FP16.
template <class From>
MATMUX_DEVICE u32 widen_pair(u32 bytes) {
  if constexpr (is_same_v<From, E5m2>) return __byte_perm(bytes, 0, 0x1404);
#if __CUDA_ARCH__ >= 890
  if constexpr (is_same_v<From, E4m3>) {
    u32 pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(bytes)));
    return pair;
  }
#endif
  return pack<F16>(to_float(From{u8(bytes)}), to_float(From{u8(bytes >> 8)}));
}
#endif

/// Rounds to nearest, ties to even. FP8 and the integers saturate, and the other types overflow to infinity.
/// NaN stays NaN, except that an integer has only zero for it.
template <class T>
MATMUX_FN T from_float(float value) {
  using namespace detail;
  if constexpr (is_same_v<T, float>) {
    return value;
  } else if constexpr (is_same_v<T, Int8> || is_same_v<T, int>) {
    constexpr float lowest = is_same_v<T, Int8> ? -128.0F : -0x1p31F;
    constexpr float highest = is_same_v<T, Int8> ? 127.0F : 0x1p31F - 128;
#ifdef __CUDA_ARCH__
    return static_cast<T>(min(max(__float2int_rn(value), int(lowest)), int(highest)));
#else
    return static_cast<T>(__builtin_isnan(value) ? 0 : __builtin_rintf(min(max(value, lowest), highest)));
#endif
  } else {
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(T) == 2) return T{u16(pack<T>(value, 0))};
#endif
#if __CUDA_ARCH__ >= 890
    if constexpr (sizeof(T) == 1 && !T::is_fnuz) return T{u8(pack<T>(value, 0))};
#endif
    constexpr int dropped = 23 - T::mantissa_bits;
    constexpr u32 ceiling = sizeof(T) == 1 ? T::largest : T::largest + 1;
    const u32 magnitude = bits_of(value) & ~(1U << 31);
    const u32 rounded = magnitude + (1U << (dropped - 1)) - 1 + (magnitude >> dropped & 1);
    u32 code = (rounded >> dropped) - (u32(127 - T::bias) << T::mantissa_bits);
    if (T::exponent_bits < 8 && float_of(magnitude) < power_of_two(1 - T::bias)) {
      // The last place of this addend is T's subnormal step, so the adder does the rounding.
      constexpr float addend = power_of_two(1 - T::bias + dropped);
      code = bits_of(float_of(magnitude) + addend) - bits_of(addend);
    }
    code = magnitude > kFloatInfinity ? T::nan : min(code, ceiling);
    if (T::is_fnuz && code == 0) return T{};
    return T{static_cast<decltype(T::bits)>(code | (bits_of(value) >> 31 != 0 ? T::sign : 0))};
  }
}

}  // namespace matmux
