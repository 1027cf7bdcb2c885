// Warpgroup matrix multiply-accumulate: d (64 x cols) += rows (64 x 32) * cols (cols x 32)^T, in e4m3.
// PTX ISA, "Asynchronous Warpgroup Level Matrix Multiply-Accumulate Instructions".
#pragma once

#include "matmux/device/sm90/sync.cuh"

namespace matmux::sm90 {

constexpr int kWgmmaK = 32;

/// Where a thread's d[0] lies in its warpgroup's slab. d[1] is to its right, d[2] and d[3] are eight rows
/// below those, and each further four are eight columns further on.
MATMUX_DEVICE u32 fragment_row() { return threadIdx.x / 32 % 4 * 16 + lane() / 4; }
MATMUX_DEVICE u32 fragment_col() { return lane() % 4 * 2; }

/// A descriptor counts 16 bytes, and has no room for the bits that name the block within its cluster.
MATMUX_DEVICE u32 descriptor_address(u32 address) { return (address & 0x3ffff) / 16; }

/// Names a K-major operand whose rows are 128 bytes long and swizzled.
MATMUX_DEVICE u64 operand_descriptor(u32 address_in_16s) {
  constexpr u64 eight_rows_apart = u64(1024 / 16) << 32;
  constexpr u64 swizzle_128 = u64(1) << 62;
  return swizzle_128 | eight_rows_apart | address_in_16s;
}

MATMUX_DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
MATMUX_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits until at most `kPending` committed groups still run. `d` is what the others wrote: naming it stops
/// the compiler from reading those registers early.
template <int kPending, int kCount>
MATMUX_DEVICE void wgmma_wait(float (&d)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
#pragma unroll
  for (float& value : d) asm volatile("" : "+f"(value)::"memory");
}

// An asm statement must spell out every register, so each width extends the list of the one before by a
// group of four. The descriptors are marked as outputs only so that they take the first operand numbers.
// clang-format off
#define MATMUX_COLS_8(f)
#define MATMUX_COLS_16(f) MATMUX_COLS_8(f) f(1, 7, 8, 9, 10)
#define MATMUX_COLS_24(f) MATMUX_COLS_16(f) f(2, 11, 12, 13, 14)
#define MATMUX_COLS_32(f) MATMUX_COLS_24(f) f(3, 15, 16, 17, 18)
#define MATMUX_COLS_40(f) MATMUX_COLS_32(f) f(4, 19, 20, 21, 22)
#define MATMUX_COLS_48(f) MATMUX_COLS_40(f) f(5, 23, 24, 25, 26)
#define MATMUX_COLS_56(f) MATMUX_COLS_48(f) f(6, 27, 28, 29, 30)
#define MATMUX_COLS_64(f) MATMUX_COLS_56(f) f(7, 31, 32, 33, 34)
#define MATMUX_COLS_72(f) MATMUX_COLS_64(f) f(8, 35, 36, 37, 38)
#define MATMUX_COLS_80(f) MATMUX_COLS_72(f) f(9, 39, 40, 41, 42)
#define MATMUX_COLS_88(f) MATMUX_COLS_80(f) f(10, 43, 44, 45, 46)
#define MATMUX_COLS_96(f) MATMUX_COLS_88(f) f(11, 47, 48, 49, 50)
#define MATMUX_COLS_104(f) MATMUX_COLS_96(f) f(12, 51, 52, 53, 54)
#define MATMUX_COLS_112(f) MATMUX_COLS_104(f) f(13, 55, 56, 57, 58)
#define MATMUX_COLS_120(f) MATMUX_COLS_112(f) f(14, 59, 60, 61, 62)
#define MATMUX_COLS_128(f) MATMUX_COLS_120(f) f(15, 63, 64, 65, 66)
#define MATMUX_COLS_136(f) MATMUX_COLS_128(f) f(16, 67, 68, 69, 70)
#define MATMUX_COLS_144(f) MATMUX_COLS_136(f) f(17, 71, 72, 73, 74)
#define MATMUX_COLS_152(f) MATMUX_COLS_144(f) f(18, 75, 76, 77, 78)
#define MATMUX_COLS_160(f) MATMUX_COLS_152(f) f(19, 79, 80, 81, 82)
#define MATMUX_COLS_168(f) MATMUX_COLS_160(f) f(20, 83, 84, 85, 86)
#define MATMUX_COLS_176(f) MATMUX_COLS_168(f) f(21, 87, 88, 89, 90)
#define MATMUX_COLS_184(f) MATMUX_COLS_176(f) f(22, 91, 92, 93, 94)
#define MATMUX_COLS_192(f) MATMUX_COLS_184(f) f(23, 95, 96, 97, 98)
#define MATMUX_COLS_200(f) MATMUX_COLS_192(f) f(24, 99, 100, 101, 102)
#define MATMUX_COLS_208(f) MATMUX_COLS_200(f) f(25, 103, 104, 105, 106)

#define MATMUX_NAMES(group, w, x, y, z) ", %" #w ", %" #x ", %" #y ", %" #z
#define MATMUX_OPERANDS(group, w, x, y, z) \
  , "+f"(d[4 * group]), "+f"(d[4 * group + 1]), "+f"(d[4 * group + 2]), "+f"(d[4 * group + 3])

#define MATMUX_WGMMA(width)                                                                        \
  MATMUX_DEVICE void wgmma(float (&d)[width / 2], u64 rows, u64 cols, u32 accumulate) {            \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0;\n"                                         \
                 "wgmma.mma_async.sync.aligned.m64n" #width "k32.f32.e4m3.e4m3"                    \
                 " {%3, %4, %5, %6" MATMUX_COLS_##width(MATMUX_NAMES) "}, %0, %1, p, 1, 1; }"      \
                 : "+l"(rows), "+l"(cols), "+r"(accumulate)                                        \
                   MATMUX_OPERANDS(0, 3, 4, 5, 6) MATMUX_COLS_##width(MATMUX_OPERANDS));           \
  }

MATMUX_WGMMA(8) MATMUX_WGMMA(16) MATMUX_WGMMA(24) MATMUX_WGMMA(32) MATMUX_WGMMA(40)
MATMUX_WGMMA(48) MATMUX_WGMMA(56) MATMUX_WGMMA(64) MATMUX_WGMMA(72) MATMUX_WGMMA(80)
MATMUX_WGMMA(88) MATMUX_WGMMA(96) MATMUX_WGMMA(104) MATMUX_WGMMA(112) MATMUX_WGMMA(120)
MATMUX_WGMMA(128) MATMUX_WGMMA(136) MATMUX_WGMMA(144) MATMUX_WGMMA(152) MATMUX_WGMMA(160)
MATMUX_WGMMA(168) MATMUX_WGMMA(176) MATMUX_WGMMA(184) MATMUX_WGMMA(192) MATMUX_WGMMA(200)
MATMUX_WGMMA(208)
// clang-format on

}  // namespace matmux::sm90
