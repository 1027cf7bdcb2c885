// A warp's share of a K step, from operands in shared memory that lie along K.
// PTX ISA, "Warp Level Matrix Multiply-Accumulate Instructions".
#pragma once

#include "matmux/device/common/hooks.hpp"
#include "matmux/device/common/kernel_spec.hpp"

namespace matmux::sm80 {

/// d (16 x 8) += a (16 x 32 bytes) * b (8 x 32 bytes)^T. In bytes, every type has the same fragments.
template <DType kType, class Sum>
MATMUX_DEVICE void mma(Sum (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define MATMUX_MMA(shape_and_types, kind)                                                                    \
  asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : kind(d[0]), kind(d[1]), kind(d[2]), kind(d[3])                                                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kType == DType::f16) MATMUX_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  if constexpr (kType == DType::bf16) MATMUX_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  if constexpr (kType == DType::f32) MATMUX_MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
  if constexpr (kType == DType::i8) MATMUX_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
#undef MATMUX_MMA
}

MATMUX_DEVICE void ldmatrix(u32 (&to)[4], const u8* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(u32(__cvta_generic_to_shared(row)))
               : "memory");
}

/// kDown x kAcross blocks of 16 x 8. Of each, a thread holds row lane / 4 and the eighth after it, at column
/// lane % 4 * 2 and the next.
template <DType kType, bool kOnTensorCores, int kDown, int kAcross, int kBytes, int kPitch>
struct WarpProduct {
  using Sum = conditional_t<kType == DType::i8, int, float>;
  using Sums = Sum[kDown][kAcross][4];

  /// The lane whose place a thread takes. Shared memory serves a 16-byte load in half the time where either
  /// neighbours or next-but-one neighbours read the same address, and this gives one to each operand.
  static MATMUX_DEVICE u32 place() {
    const u32 lane = threadIdx.x % 32;
    return kOnTensorCores ? lane : (lane & 0x19) | (lane << 1 & 4) | (lane >> 1 & 2);
  }

  /// `a` and `b` point at the warp's first lines.
  static MATMUX_DEVICE void add(Sums& sums, const u8* a, const u8* b) {
    if constexpr (kOnTensorCores) {
      add_by_mma(sums, a, b);
    } else {
      add_by_fma(sums, a, b);
    }
  }

  static MATMUX_DEVICE void load(u32 (&fragment)[4], const u8* row) {
    ldmatrix(fragment, row);
    if constexpr (kType == DType::f32) {
      // mma would cut the low bits off, which biases a sum.
      for (u32& value : fragment) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(value) : "f"(__uint_as_float(value)));
    }
  }

  static MATMUX_DEVICE void add_by_mma(Sums& sums, const u8* a, const u8* b) {
    const u32 lane = threadIdx.x % 32;
#pragma unroll
    for (int k = 0; k < kBytes; k += 64) {
      u32 cols[kAcross][4];
#pragma unroll
      for (int j = 0; j < kAcross; ++j) load(cols[j], b + (j * 8 + lane % 8) * kPitch + k + lane / 8 * 16);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int i = 0; i < kDown; ++i) {
          u32 rows[4];
          load(rows, a + (i * 16 + lane % 16) * kPitch + k + half * 32 + lane / 16 * 16);
#pragma unroll
          for (int j = 0; j < kAcross; ++j)
            mma<kType>(sums[i][j], rows, cols[j][2 * half], cols[j][2 * half + 1]);
        }
      }
    }
  }

  /// Exact FP32, with the sums where mma would have put them.
  static MATMUX_DEVICE void add_by_fma(Sums& sums, const u8* a, const u8* b) {
    const u32 lane = place();
#pragma unroll
    for (int k = 0; k < kBytes; k += 16) {
      Vec<4> rows[2 * kDown], cols[2 * kAcross];
#pragma unroll
      for (int j = 0; j < 2 * kAcross; ++j)
        cols[j] = *reinterpret_cast<const Vec<4>*>(b + (j / 2 * 8 + lane % 4 * 2 + j % 2) * kPitch + k);
#pragma unroll
      for (int i = 0; i < 2 * kDown; ++i)
        rows[i] = *reinterpret_cast<const Vec<4>*>(a + (i * 8 + lane / 4) * kPitch + k);
#pragma unroll
      for (int n = 0; n < 4 * 2 * kDown; ++n) {
        const int i = n / 4, depth = n % 4;
#pragma unroll
        for (int j = 0; j < 2 * kAcross; ++j)
          sums[i / 2][j / 2][i % 2 * 2 + j % 2] += rows[i][depth] * cols[j][depth];
      }
    }
  }
};

}  // namespace matmux::sm80
