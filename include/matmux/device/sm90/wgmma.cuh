// Warpgroup matrix multiply-accumulate: d (64 x cols) += rows (64 x 32 bytes) * cols (cols x 32 bytes)^T.
// PTX ISA, "Asynchronous Warpgroup Level Matrix Multiply-Accumulate Instructions".
#pragma once

#include "matmux/device/sm90/geometry.hpp"
#include "matmux/device/sm90_sm100/sync.cuh"

namespace matmux::sm90 {

constexpr int kWgmmaBytes = 32;

/// Where a thread's d[0] lies in its warpgroup's MMA tile. d[1] is to its right, d[2] and d[3] are eight rows
/// below those, and each further four are eight columns further on.
MATMUX_DEVICE u32 fragment_row() { return threadIdx.x / 32 % 4 * 16 + lane() / 4; }
MATMUX_DEVICE u32 fragment_col() { return lane() % 4 * 2; }

/// Moves a warp's 16 x 8 of 16-bit values, two to a register, as two 8 x 8 blocks whose rows lanes 0-15 name.
template <bool kTransposed>
MATMUX_DEVICE void stmatrix(u32 row, u32 upper, u32 lower) {
  if constexpr (kTransposed) {
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(row), "r"(upper),
                 "r"(lower)
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};" ::"r"(row), "r"(upper), "r"(lower)
                 : "memory");
  }
}

template <bool kTransposed>
MATMUX_DEVICE void ldmatrix(u32 (&to)[2], u32 row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(to[0]), "=r"(to[1])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(to[0]), "=r"(to[1])
                 : "r"(row)
                 : "memory");
  }
}

/// A descriptor counts 16 bytes, and has no room for the bits that name the block within its cluster.
MATMUX_DEVICE u32 descriptor_address(u32 address) { return (address & 0x3ffff) / 16; }

/// Names the `part`th 32 bytes of K of an operand in swizzled rows of 128 bytes. Those rows are its lines;
/// or, if it is transposed, they are its steps along K, in chunks of 64 lines.
template <Layout kLayout>
MATMUX_DEVICE u64 operand_descriptor(u32 address_in_16s, int part) {
  constexpr u64 eight_rows_apart = u64(8 * kBlockBytes / 16) << 32;
  constexpr u64 swizzle_128 = u64(1) << 62;
  constexpr u32 chunks_apart = kChunkLines * kBlockBytes / 16 << 16;
  const u32 low = kLayout == Layout::mn_major ? chunks_apart + part * (kWgmmaBytes / 2 * kBlockBytes / 16)
                                              : part * (kWgmmaBytes / 16);
  return swizzle_128 | eight_rows_apart | (address_in_16s + low);
}

// The text of the instruction that depends on the operands: after its width, and after its operands.
template <DType kRows, DType kCols>
struct TypesText;
// clang-format off
template <> struct TypesText<DType::e4m3, DType::e4m3> { static constexpr char text[] = "k32.f32.e4m3.e4m3"; };
template <> struct TypesText<DType::e4m3, DType::e5m2> { static constexpr char text[] = "k32.f32.e4m3.e5m2"; };
template <> struct TypesText<DType::e5m2, DType::e4m3> { static constexpr char text[] = "k32.f32.e5m2.e4m3"; };
template <> struct TypesText<DType::e5m2, DType::e5m2> { static constexpr char text[] = "k32.f32.e5m2.e5m2"; };
template <> struct TypesText<DType::bf16, DType::bf16> { static constexpr char text[] = "k16.f32.bf16.bf16"; };
template <> struct TypesText<DType::f16, DType::f16>   { static constexpr char text[] = "k16.f32.f16.f16"; };
template <> struct TypesText<DType::f32, DType::f32>   { static constexpr char text[] = "k8.f32.tf32.tf32"; };
template <> struct TypesText<DType::i8, DType::i8>     { static constexpr char text[] = "k32.s32.s8.s8"; };

struct NoTail    { static constexpr char text[] = " "; };
struct SignsTail { static constexpr char text[] = ", 1, 1"; };
struct KMajorTail { static constexpr char text[] = ", 1, 1, 0"; };
template <bool kRows, bool kCols>
struct TransposesTail { static constexpr char text[] = {',', '1', ',', '1', ',', '0' + kRows, ',', '0' + kCols, 0}; };
// clang-format on

template <Operand kRows, Operand kCols>
struct Instruction {
  using Types = TypesText<kRows.type, kCols.type>;
  using Tail =
      conditional_t<size_of(kRows.type) == 2,
                    TransposesTail<kRows.layout == Layout::mn_major, kCols.layout == Layout::mn_major>,
                    conditional_t<kRows.type == DType::i8, NoTail, SignsTail>>;
};

/// For rows that come from registers, in the type of the columns, which are K-major.
template <Operand kCols>
struct RegisterInstruction {
  using Types = TypesText<kCols.type, kCols.type>;
  using Tail = conditional_t<size_of(kCols.type) == 2, KMajorTail, SignsTail>;
};

MATMUX_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
MATMUX_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits until at most `kPending` committed groups still run.
template <int kPending>
MATMUX_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// `d` is what the other groups wrote: naming it stops the compiler from reading those registers early.
template <int kPending, class Value, int kCount>
MATMUX_DEVICE void wgmma_wait(Value (&d)[kCount]) {
  wgmma_wait<kPending>();
#pragma unroll
  for (Value& value : d) {
    if constexpr (is_same_v<Value, float>) asm volatile("" : "+f"(value)::"memory");
    if constexpr (is_same_v<Value, int>) asm volatile("" : "+r"(value)::"memory");
  }
}

// An asm statement must spell out every register, so each width extends the list of the one before by a
// group of four. The descriptors are marked as outputs only so that they take the first operand numbers.
// clang-format off
#define MATMUX_COLS_8(f, kind)
#define MATMUX_COLS_16(f, kind) MATMUX_COLS_8(f, kind) f(kind, 1, 7, 8, 9, 10)
#define MATMUX_COLS_24(f, kind) MATMUX_COLS_16(f, kind) f(kind, 2, 11, 12, 13, 14)
#define MATMUX_COLS_32(f, kind) MATMUX_COLS_24(f, kind) f(kind, 3, 15, 16, 17, 18)
#define MATMUX_COLS_40(f, kind) MATMUX_COLS_32(f, kind) f(kind, 4, 19, 20, 21, 22)
#define MATMUX_COLS_48(f, kind) MATMUX_COLS_40(f, kind) f(kind, 5, 23, 24, 25, 26)
#define MATMUX_COLS_56(f, kind) MATMUX_COLS_48(f, kind) f(kind, 6, 27, 28, 29, 30)
#define MATMUX_COLS_64(f, kind) MATMUX_COLS_56(f, kind) f(kind, 7, 31, 32, 33, 34)
#define MATMUX_COLS_72(f, kind) MATMUX_COLS_64(f, kind) f(kind, 8, 35, 36, 37, 38)
#define MATMUX_COLS_80(f, kind) MATMUX_COLS_72(f, kind) f(kind, 9, 39, 40, 41, 42)
#define MATMUX_COLS_88(f, kind) MATMUX_COLS_80(f, kind) f(kind, 10, 43, 44, 45, 46)
#define MATMUX_COLS_96(f, kind) MATMUX_COLS_88(f, kind) f(kind, 11, 47, 48, 49, 50)
#define MATMUX_COLS_104(f, kind) MATMUX_COLS_96(f, kind) f(kind, 12, 51, 52, 53, 54)
#define MATMUX_COLS_112(f, kind) MATMUX_COLS_104(f, kind) f(kind, 13, 55, 56, 57, 58)
#define MATMUX_COLS_120(f, kind) MATMUX_COLS_112(f, kind) f(kind, 14, 59, 60, 61, 62)
#define MATMUX_COLS_128(f, kind) MATMUX_COLS_120(f, kind) f(kind, 15, 63, 64, 65, 66)
#define MATMUX_COLS_136(f, kind) MATMUX_COLS_128(f, kind) f(kind, 16, 67, 68, 69, 70)
#define MATMUX_COLS_144(f, kind) MATMUX_COLS_136(f, kind) f(kind, 17, 71, 72, 73, 74)
#define MATMUX_COLS_152(f, kind) MATMUX_COLS_144(f, kind) f(kind, 18, 75, 76, 77, 78)
#define MATMUX_COLS_160(f, kind) MATMUX_COLS_152(f, kind) f(kind, 19, 79, 80, 81, 82)
#define MATMUX_COLS_168(f, kind) MATMUX_COLS_160(f, kind) f(kind, 20, 83, 84, 85, 86)
#define MATMUX_COLS_176(f, kind) MATMUX_COLS_168(f, kind) f(kind, 21, 87, 88, 89, 90)
#define MATMUX_COLS_184(f, kind) MATMUX_COLS_176(f, kind) f(kind, 22, 91, 92, 93, 94)
#define MATMUX_COLS_192(f, kind) MATMUX_COLS_184(f, kind) f(kind, 23, 95, 96, 97, 98)
#define MATMUX_COLS_200(f, kind) MATMUX_COLS_192(f, kind) f(kind, 24, 99, 100, 101, 102)
#define MATMUX_COLS_208(f, kind) MATMUX_COLS_200(f, kind) f(kind, 25, 103, 104, 105, 106)
#define MATMUX_COLS_216(f, kind) MATMUX_COLS_208(f, kind) f(kind, 26, 107, 108, 109, 110)
#define MATMUX_COLS_224(f, kind) MATMUX_COLS_216(f, kind) f(kind, 27, 111, 112, 113, 114)
#define MATMUX_COLS_232(f, kind) MATMUX_COLS_224(f, kind) f(kind, 28, 115, 116, 117, 118)
#define MATMUX_COLS_240(f, kind) MATMUX_COLS_232(f, kind) f(kind, 29, 119, 120, 121, 122)
#define MATMUX_COLS_248(f, kind) MATMUX_COLS_240(f, kind) f(kind, 30, 123, 124, 125, 126)
#define MATMUX_COLS_256(f, kind) MATMUX_COLS_248(f, kind) f(kind, 31, 127, 128, 129, 130)

#define MATMUX_NAMES(kind, group, w, x, y, z) ", %" #w ", %" #x ", %" #y ", %" #z
#define MATMUX_OPERANDS(kind, group, w, x, y, z) \
  , kind(d[4 * group]), kind(d[4 * group + 1]), kind(d[4 * group + 2]), kind(d[4 * group + 3])

#define MATMUX_WGMMA(Value, kind, width, types_operand, tail_operand)                                    \
  template <class Text>                                                                                  \
  MATMUX_DEVICE void wgmma(Value (&d)[width / 2], u64 rows, u64 cols, u32 accumulate) {                  \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0;\n"                                               \
                 "wgmma.mma_async.sync.aligned.m64n" #width "%" #types_operand                           \
                 " {%3, %4, %5, %6" MATMUX_COLS_##width(MATMUX_NAMES, kind) "}, %0, %1, p%" #tail_operand "; }" \
                 : "+l"(rows), "+l"(cols), "+r"(accumulate)                                              \
                   MATMUX_OPERANDS(kind, 0, 3, 4, 5, 6) MATMUX_COLS_##width(MATMUX_OPERANDS, kind)       \
                 : "C"(Text::Types::text), "C"(Text::Tail::text));                                       \
  }
// The same with its rows in four registers. Those are inputs, so their numbers follow the accumulators'.
#define MATMUX_WGMMA_FROM_REGISTERS(width, types_operand, tail_operand, w, x, y, z)                      \
  template <class Text>                                                                                  \
  MATMUX_DEVICE void wgmma(float (&d)[width / 2], const u32 (&rows)[4], u64 cols, u32 accumulate) {      \
    u32 unused = 0;                                                                                      \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0;\n"                                               \
                 "wgmma.mma_async.sync.aligned.m64n" #width "%" #types_operand                           \
                 " {%3, %4, %5, %6" MATMUX_COLS_##width(MATMUX_NAMES, "+f") "},"                         \
                 " {%" #w ", %" #x ", %" #y ", %" #z "}, %1, p%" #tail_operand "; }"                     \
                 : "+r"(unused), "+l"(cols), "+r"(accumulate)                                            \
                   MATMUX_OPERANDS("+f", 0, 3, 4, 5, 6) MATMUX_COLS_##width(MATMUX_OPERANDS, "+f")       \
                 : "C"(Text::Types::text), "C"(Text::Tail::text),                                        \
                   "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]));                              \
  }
#define MATMUX_FLOATS(width, types_operand, tail_operand, ...) \
  MATMUX_WGMMA(float, "+f", width, types_operand, tail_operand) \
  MATMUX_WGMMA_FROM_REGISTERS(width, types_operand, tail_operand, __VA_ARGS__)
#define MATMUX_INTS(...) MATMUX_WGMMA(int, "+r", __VA_ARGS__)

MATMUX_FLOATS(8, 7, 8, 9, 10, 11, 12) MATMUX_FLOATS(16, 11, 12, 13, 14, 15, 16)
MATMUX_FLOATS(24, 15, 16, 17, 18, 19, 20) MATMUX_FLOATS(32, 19, 20, 21, 22, 23, 24)
MATMUX_FLOATS(40, 23, 24, 25, 26, 27, 28) MATMUX_FLOATS(48, 27, 28, 29, 30, 31, 32)
MATMUX_FLOATS(56, 31, 32, 33, 34, 35, 36) MATMUX_FLOATS(64, 35, 36, 37, 38, 39, 40)
MATMUX_FLOATS(72, 39, 40, 41, 42, 43, 44) MATMUX_FLOATS(80, 43, 44, 45, 46, 47, 48)
MATMUX_FLOATS(88, 47, 48, 49, 50, 51, 52) MATMUX_FLOATS(96, 51, 52, 53, 54, 55, 56)
MATMUX_FLOATS(104, 55, 56, 57, 58, 59, 60) MATMUX_FLOATS(112, 59, 60, 61, 62, 63, 64)
MATMUX_FLOATS(120, 63, 64, 65, 66, 67, 68) MATMUX_FLOATS(128, 67, 68, 69, 70, 71, 72)
MATMUX_FLOATS(136, 71, 72, 73, 74, 75, 76) MATMUX_FLOATS(144, 75, 76, 77, 78, 79, 80)
MATMUX_FLOATS(152, 79, 80, 81, 82, 83, 84) MATMUX_FLOATS(160, 83, 84, 85, 86, 87, 88)
MATMUX_FLOATS(168, 87, 88, 89, 90, 91, 92) MATMUX_FLOATS(176, 91, 92, 93, 94, 95, 96)
MATMUX_FLOATS(184, 95, 96, 97, 98, 99, 100) MATMUX_FLOATS(192, 99, 100, 101, 102, 103, 104)
MATMUX_FLOATS(200, 103, 104, 105, 106, 107, 108) MATMUX_FLOATS(208, 107, 108, 109, 110, 111, 112)
MATMUX_FLOATS(256, 131, 132, 133, 134, 135, 136)

MATMUX_INTS(8, 7, 8) MATMUX_INTS(16, 11, 12) MATMUX_INTS(24, 15, 16) MATMUX_INTS(32, 19, 20)
MATMUX_INTS(48, 27, 28) MATMUX_INTS(64, 35, 36) MATMUX_INTS(80, 43, 44) MATMUX_INTS(96, 51, 52)
MATMUX_INTS(112, 59, 60) MATMUX_INTS(128, 67, 68) MATMUX_INTS(144, 75, 76) MATMUX_INTS(160, 83, 84)
MATMUX_INTS(176, 91, 92) MATMUX_INTS(192, 99, 100) MATMUX_INTS(208, 107, 108) MATMUX_INTS(256, 131, 132)
// clang-format on

}  // namespace matmux::sm90
