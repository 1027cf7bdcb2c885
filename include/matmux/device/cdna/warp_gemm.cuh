// The warp GEMM dispatcher: from types, a shape and options to matrix instructions and lane layouts.
#pragma once

#include "matmux/device/cdna/lanes.hpp"
#include "matmux/device/cdna/mfma.cuh"

namespace matmux::cdna {

/// The FP8 types of the chip that is being compiled for.
using Fp8 = conditional_t<kChip == Chip::gfx942, E4m3Fnuz, E4m3>;
using Bf8 = conditional_t<kChip == Chip::gfx942, E5m2Fnuz, E5m2>;

/// The depth of the deepest instruction that divides kK, or 0 if there is none.
template <Format kFirst, Format kSecond, int kSide, bool kSparse, int kK, int kDepth = 128>
MATMUX_FN constexpr int deepest_instruction() {
  if constexpr (kDepth == 0) {
    return 0;
  } else {
    constexpr bool exists = !is_same_v<typename Mfma<kFirst, kSecond, kSide, kDepth, kSparse>::Operand, void>;
    return exists && kK % kDepth == 0
               ? kDepth
               : deepest_instruction<kFirst, kSecond, kSide, kSparse, kK, kDepth / 2>();
  }
}

/// C += A * B, of kM x kK and kK x kN, by all 64 lanes of a wave. a_place(), b_place() and c_place() say
/// which elements a lane's fragments hold.
///
///   kK           any multiple of an instruction's depth, which is then issued on each slice of the fragments
///   kTransposeC  A and B trade places in the instruction, so a lane's sums run along rows and not columns
///   kSwizzleA    A's rows are dealt out so that a lane's sums are runs of eight, not four
///   kSparse      A has at most two non-zeros in each aligned four along K; a row with more gives NaN
///   kAccesses    a lane's part of K is so many runs, each to be loaded in one access
template <class A, class B, class Sum, int kM, int kN, int kK, bool kTransposeC = false,
          bool kSwizzleA = false, bool kSparse = false, int kAccesses = 1>
class WarpGemm : public LaneLayout<kM, kN, kK, kTransposeC, kSwizzleA, kAccesses> {
  // The formats follow the operands when they trade places.
  static constexpr Format kFirst = kFormatOf<conditional_t<kTransposeC, B, A>>;
  static constexpr Format kSecond = kFormatOf<conditional_t<kTransposeC, A, B>>;
  static constexpr int kSide = min(kM, kN);
  static constexpr int kDepth = deepest_instruction<kFirst, kSecond, kSide, kSparse, kK>();
  static constexpr int kRun = WarpGemm::operand_size / max(kAccesses, 1);

  static_assert(kChip != Chip::other, "WarpGemm: the chip must be gfx942 or gfx950");
  static_assert(kFirst != Format::none &&
                    (kFirst == kSecond || (is_8_bit_float(kFirst) && is_8_bit_float(kSecond))),
                "WarpGemm: A and B must both be FP8, or have one type of F16, Bf16, float and Int8");
  static_assert(kIsReadRightly<A> && kIsReadRightly<B>,
                "WarpGemm: this chip would misread the FP8 type: gfx942 takes FNUZ, and gfx950 takes OCP");
  static_assert(is_same_v<Sum, conditional_t<is_same_v<A, Int8>, int, float>>,
                "WarpGemm: the accumulator must be int for Int8, and otherwise float");
  static_assert((kM == kN && (kM == 16 || kM == 32)) || (kSide == 4 && kM * kN == 4 * kLanes),
                "WarpGemm: M x N must be 16x16, 32x32, 4x64 or 64x4");
  static_assert(!kSparse || (is_same_v<A, F16> && kM == kN && !kTransposeC),
                "WarpGemm: structured sparsity needs F16 and a square shape, and excludes TransposeC");
  static_assert(!kSwizzleA || (kM == 32 && !kTransposeC),
                "WarpGemm: SwizzleA needs a 32x32 shape, and excludes TransposeC");
  static_assert(deepest_instruction<kFirst, kSecond, kSide, kSparse, 128>() != 0,
                "WarpGemm: there is no instruction of this M x N for these types");
  static_assert(kK > 0 && kDepth != 0, "WarpGemm: K must be a multiple of an instruction's depth");
  static_assert(
      (kAccesses == 1 || kAccesses == 2 || kAccesses == 4) && kRun * kAccesses == WarpGemm::operand_size &&
          (!kSparse || kRun % 4 == 0),
      "WarpGemm: the access count must be 1, 2 or 4, and divide a lane's elements (if sparse, its fours)");

  using Instruction = Mfma<kFirst, kSecond, kSide, kDepth, kSparse>;

 public:
  static constexpr int instructions = kK / kDepth;

  using FragmentA = A[WarpGemm::operand_size];
  using FragmentB = B[WarpGemm::operand_size];
  using FragmentC = Sum[WarpGemm::sum_size];

  static MATMUX_DEVICE void add(FragmentC& c, const FragmentA& a, const FragmentB& b) {
    // The instructions visit K in another order than the layout's. The order is the same for A and B, so the
    // sum is unchanged.
#pragma unroll
    for (int i = 0; i < instructions; ++i) issue(c, a, b, i);
  }

  /// With MX scales, on gfx950. Lane l gives the E8M0 scales of row l % kM of A and column l % kN of B, for
  /// the 32 elements of K from 32 * (l / kM) on.
  static MATMUX_DEVICE void add_scaled(FragmentC& c, const FragmentA& a, const FragmentB& b, u8 a_scale,
                                       u8 b_scale) {
    static_assert(kChip != Chip::gfx942 && is_8_bit_float(kFirst) && kSide * kK == 2048,
                  "WarpGemm: MX scales need gfx950, FP8, and a shape of 16x16x128 or 32x32x64");
    static_assert(kAccesses == 2 && !kSwizzleA,
                  "WarpGemm: MX scales need the instruction's own lane order: two accesses, and no SwizzleA");
    // The compiler picks the unscaled opcode for constant zeros, but an E8M0 of zero means 2^-127. Setting a
    // bit that the hardware ignores prevents that.
    constexpr int unused = 1 << 8;
    if constexpr (kChip == Chip::gfx950)
      issue(c, a, b, 0, unused | (kTransposeC ? b_scale : a_scale),
            unused | (kTransposeC ? a_scale : b_scale));
  }

 private:
  template <class... Scales>
  static MATMUX_DEVICE void issue(FragmentC& c, const FragmentA& a, const FragmentB& b, int slice,
                                  Scales... scales) {
    typename Instruction::Operand of_a, of_b;
    Registers<Sum, WarpGemm::sum_size> sums;
    __builtin_memcpy(&of_a, a + slice * sizeof of_a / sizeof(A), sizeof of_a);
    __builtin_memcpy(&of_b, b + slice * sizeof of_b / sizeof(B), sizeof of_b);
    __builtin_memcpy(&sums, c, sizeof sums);
    sums = Instruction::issue(kTransposeC ? of_b : of_a, kTransposeC ? of_a : of_b, sums, scales...);
    __builtin_memcpy(c, &sums, sizeof sums);
  }
};

}  // namespace matmux::cdna
