// The matrix instructions of CDNA 3 (gfx942) and CDNA 4 (gfx950).
#pragma once

#include "matmux/device/common/numeric.hpp"

namespace matmux::cdna {

/// The chip that is being compiled for. A single-source build also has a pass for the host.
enum class Chip { gfx942, gfx950, host, other };

#if defined(__gfx942__)
constexpr Chip kChip = Chip::gfx942;
#elif defined(__gfx950__)
constexpr Chip kChip = Chip::gfx950;
#elif defined(__HIP_DEVICE_COMPILE__)
constexpr Chip kChip = Chip::other;
#else
constexpr Chip kChip = Chip::host;
#endif

/// An operand as opcodes name it. fp8 (E4M3) and bf8 (E5M2) mean FNUZ on gfx942, and OCP on gfx950.
enum class Format { none, f32, f16, bf16, fp8, bf8, i8 };

template <class T>
constexpr Format kFormatOf = is_same_v<T, float>                            ? Format::f32
                             : is_same_v<T, F16>                            ? Format::f16
                             : is_same_v<T, Bf16>                           ? Format::bf16
                             : is_same_v<T, E4m3> || is_same_v<T, E4m3Fnuz> ? Format::fp8
                             : is_same_v<T, E5m2> || is_same_v<T, E5m2Fnuz> ? Format::bf8
                             : is_same_v<T, Int8>                           ? Format::i8
                                                                            : Format::none;

/// Whether this chip's instructions read T's bits as T defines them. FP8 comes in two encodings, and each
/// chip reads only one.
template <class T>
constexpr bool kIsReadRightly = kChip == Chip::gfx942   ? !is_same_v<T, E4m3> && !is_same_v<T, E5m2>
                                : kChip == Chip::gfx950 ? !is_same_v<T, E4m3Fnuz> && !is_same_v<T, E5m2Fnuz>
                                                        : true;

template <class T, int kSize>
using Registers = T __attribute__((ext_vector_type(kSize)));

/// sums += first * second, of kSide x kDepth and kDepth x kSide. With a side of 4, sixteen such products.
template <Format kFirst, Format kSecond, int kSide, int kDepth, bool kSparse = false>
struct Mfma {
  using Operand = void;  // there is no such instruction
};

#define MATMUX_MFMA(first, second, side, depth, builtin, ...)          \
  template <>                                                          \
  struct Mfma<Format::first, Format::second, side, depth> {            \
    using Operand = __VA_ARGS__;                                       \
    template <class Sums>                                              \
    static MATMUX_DEVICE Sums issue(Operand a, Operand b, Sums sums) { \
      return builtin(a, b, sums, 0, 0, 0);                             \
    }                                                                  \
  };

// clang-format off
MATMUX_MFMA(f32,  f32,  16,  4, __builtin_amdgcn_mfma_f32_16x16x4f32,        float)
MATMUX_MFMA(f16,  f16,   4,  4, __builtin_amdgcn_mfma_f32_4x4x4f16,          Registers<_Float16, 4>)
MATMUX_MFMA(f16,  f16,  16, 16, __builtin_amdgcn_mfma_f32_16x16x16f16,       Registers<_Float16, 4>)
MATMUX_MFMA(f16,  f16,  32,  8, __builtin_amdgcn_mfma_f32_32x32x8f16,        Registers<_Float16, 4>)
MATMUX_MFMA(bf16, bf16,  4,  4, __builtin_amdgcn_mfma_f32_4x4x4bf16_1k,      Registers<short, 4>)
MATMUX_MFMA(bf16, bf16, 16, 16, __builtin_amdgcn_mfma_f32_16x16x16bf16_1k,   Registers<short, 4>)
MATMUX_MFMA(bf16, bf16, 32,  8, __builtin_amdgcn_mfma_f32_32x32x8bf16_1k,    Registers<short, 4>)
MATMUX_MFMA(fp8,  fp8,  16, 32, __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8,  long)
MATMUX_MFMA(fp8,  bf8,  16, 32, __builtin_amdgcn_mfma_f32_16x16x32_fp8_bf8,  long)
MATMUX_MFMA(bf8,  fp8,  16, 32, __builtin_amdgcn_mfma_f32_16x16x32_bf8_fp8,  long)
MATMUX_MFMA(bf8,  bf8,  16, 32, __builtin_amdgcn_mfma_f32_16x16x32_bf8_bf8,  long)
MATMUX_MFMA(fp8,  fp8,  32, 16, __builtin_amdgcn_mfma_f32_32x32x16_fp8_fp8,  long)
MATMUX_MFMA(fp8,  bf8,  32, 16, __builtin_amdgcn_mfma_f32_32x32x16_fp8_bf8,  long)
MATMUX_MFMA(bf8,  fp8,  32, 16, __builtin_amdgcn_mfma_f32_32x32x16_bf8_fp8,  long)
MATMUX_MFMA(bf8,  bf8,  32, 16, __builtin_amdgcn_mfma_f32_32x32x16_bf8_bf8,  long)
MATMUX_MFMA(i8,   i8,   16, 32, __builtin_amdgcn_mfma_i32_16x16x32_i8,       long)
MATMUX_MFMA(i8,   i8,   32, 16, __builtin_amdgcn_mfma_i32_32x32x16_i8,       long)
#ifdef __gfx950__
MATMUX_MFMA(f16,  f16,  16, 32, __builtin_amdgcn_mfma_f32_16x16x32_f16,      Registers<_Float16, 8>)
MATMUX_MFMA(f16,  f16,  32, 16, __builtin_amdgcn_mfma_f32_32x32x16_f16,      Registers<_Float16, 8>)
MATMUX_MFMA(bf16, bf16, 16, 32, __builtin_amdgcn_mfma_f32_16x16x32_bf16,     Registers<__bf16, 8>)
MATMUX_MFMA(bf16, bf16, 32, 16, __builtin_amdgcn_mfma_f32_32x32x16_bf16,     Registers<__bf16, 8>)
MATMUX_MFMA(i8,   i8,   16, 64, __builtin_amdgcn_mfma_i32_16x16x64_i8,       Registers<int, 4>)
#endif
// clang-format on
#undef MATMUX_MFMA

MATMUX_FN constexpr bool is_8_bit_float(Format format) {
  return format == Format::fp8 || format == Format::bf8;
}

#ifdef __gfx950__
/// f8f6f4, 16x16x128 and 32x32x64, which takes its formats as immediates. The low byte of each scale is an
/// E8M0. For two constant zeros the compiler picks the opcode that has no scales.
template <Format kFirst, Format kSecond, int kSide, int kDepth>
  requires(is_8_bit_float(kFirst) && is_8_bit_float(kSecond) && kSide >= 16 && kSide * kDepth == 2048)  //
struct Mfma<kFirst, kSecond, kSide, kDepth> {
  using Operand = Registers<int, 8>;

  template <class Sums>
  static MATMUX_DEVICE Sums issue(Operand a, Operand b, Sums sums, int a_scale = 0, int b_scale = 0) {
    constexpr int first = kFirst == Format::bf8, second = kSecond == Format::bf8;
    if constexpr (kSide == 16) {
      return __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(a, b, sums, first, second, 0, a_scale, 0,
                                                              b_scale);
    } else {
      return __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4(a, b, sums, first, second, 0, a_scale, 0,
                                                             b_scale);
    }
  }
};
#endif

/// SMFMAC, the 2:4 sparse instruction, at 16x16x32 and 32x32x16. It takes two of every four elements of the
/// first operand, and their indices. This wrapper is given all four and compresses them. If more than two are
/// nonzero it substitutes a NaN, so that the loss shows.
template <int kSide, int kDepth>
  requires(kSide >= 16 && kSide * kDepth == 512)
struct Mfma<Format::f16, Format::f16, kSide, kDepth, true> {
  using Operand = Registers<_Float16, 8>;

  template <class Sums>
  static MATMUX_DEVICE Sums issue(Operand a, Operand b, Sums sums) {
    Registers<_Float16, 4> kept;
    int places = 0;
#pragma unroll
    for (int four = 0; four < 2; ++four) {
      const _Float16 w = a[4 * four], x = a[4 * four + 1], y = a[4 * four + 2], z = a[4 * four + 3];
      const int low = w != 0 ? 0 : x != 0 ? 1 : 2;
      const int high = z != 0 || low == 2 ? 3 : y != 0 || low == 1 ? 2 : 1;
      const bool is_too_dense = (w != 0) + (x != 0) + (y != 0) + (z != 0) > 2;
      kept[2 * four] = is_too_dense ? _Float16(__builtin_nanf("")) : low == 0 ? w : low == 1 ? x : y;
      kept[2 * four + 1] = high == 3 ? z : high == 2 ? y : x;
      places |= (low | high << 2) << 4 * four;
    }
    if constexpr (kSide == 16) {
      return __builtin_amdgcn_smfmac_f32_16x16x32_f16(kept, b, sums, places, 0, 0);
    } else {
      return __builtin_amdgcn_smfmac_f32_32x32x16_f16(kept, b, sums, places, 0, 0);
    }
  }
};

}  // namespace matmux::cdna
