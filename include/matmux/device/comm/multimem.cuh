// Loads, stores and reductions on a multicast address, which stands for the same place on several GPUs. See
// "multimem" among the PTX ISA's data movement instructions. Any other address is undefined here, as is a
// plain access to a multicast one. An address must be aligned to all the bytes that the instruction takes.
#pragma once

#include "matmux/device/comm/multimem_text.hpp"
#include "matmux/device/common/hooks.hpp"

namespace matmux::multimem {

/// The widest type that the switch can accumulate T in.
template <class T, Op kOp>
using WidestSum =
    conditional_t<kOp != Op::add, T,
                  conditional_t<detail::kIsHalf<T>, float, conditional_t<detail::kIsFp8<T>, F16, T>>>;

/// How many of T share a register, when the packing is automatic.
template <class T>
constexpr int kPacked = sizeof(T) < 4 ? 4 / int(sizeof(T)) : 1;

namespace detail {

// nvcc's pass for the host has no target, and refuses none.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
constexpr bool kTargetHasMultimem = true;
#else
constexpr bool kTargetHasMultimem = false;
#endif
// ptxas takes the FP8 forms for sm_120a and sm_121a, but not for their family, sm_120f.
#if !defined(__CUDA_ARCH__) || defined(__CUDA_ARCH_FEAT_SM100_ALL) || __CUDA_ARCH_SPECIFIC__ >= 1000 || \
    (__CUDA_ARCH_FAMILY_SPECIFIC__ >= 1000 && __CUDA_ARCH_FAMILY_SPECIFIC__ < 1200)
constexpr bool kTargetHasFp8 = true;
#else
constexpr bool kTargetHasFp8 = false;
#endif

template <Instruction kInstruction, class T, int kCount, int kWidth, Op kOp, Scope kScope,
          Consistency kConsistency, class Sum = T>
struct Form {
  static constexpr bool loads = kInstruction == Instruction::ld_reduce;
  static constexpr bool is_narrow = kIsHalf<T> || kIsFp8<T>;
  static constexpr int bytes = kCount * kWidth * int(sizeof(T));

  static_assert(kTargetHasMultimem || bytes < 0, "multimem: the target must be sm_90 or later");
  static_assert(
      kTargetHasFp8 || !kIsFp8<T>,
      "multimem: FP8 needs a Blackwell target with a suffix, such as sm_100a or sm_100f, but not sm_120f");
  static_assert(
      is_narrow || kIsInteger<T> || kOneOf<T, float, double>,
      "multimem: the type must be E4m3, E5m2, F16, Bf16, float, double, or a 32- or 64-bit integer");

  static_assert(kCount == 1 || kCount == 2 || kCount == 4 || kCount == 8,
                "multimem: the count must be 1, 2, 4 or 8");
  static_assert(kWidth == 1 || (kWidth == 2 && is_narrow) || (kWidth == 4 && kIsFp8<T>),
                "multimem: the width must be 1, or 2 for 16-bit types, or 2 or 4 for FP8");
  static_assert(bytes == 4 || bytes == 8 || bytes == 16,
                "multimem: the values must total 32, 64 or 128 bits");
  static_assert(kCount == 1 || !(kIsInteger<T> || is_same_v<T, double>),
                "multimem: integers and double take no vector, so the count must be 1");

  static_assert(!is_bitwise(kOp) || kIsInteger<T>, "multimem: and, or and xor take only integers");
  static_assert((kOp != Op::min && kOp != Op::max) || kIsInteger<T> || (is_narrow && loads),
                "multimem: min and max take integers, and in ld_reduce also 16-bit and FP8 types");
  static_assert(kInstruction == Instruction::st || kOp != Op::add || !(kIsSigned<T> && sizeof(T) == 8),
                "multimem: add takes no signed 64-bit integer; an unsigned one gives the same bits");
  static_assert(kInstruction != Instruction::red || !kIsFp8<T>, "multimem: red takes no FP8");
  static_assert(kOneOf<Sum, T, WidestSum<T, kOp>>,
                "multimem: only add accumulates in another type: float for 16-bit types, and F16 for FP8");

  static_assert(!loads || kConsistency != Consistency::release,
                "multimem: ld_reduce must be weak, relaxed or acquire");
  static_assert(kInstruction != Instruction::st || kConsistency != Consistency::acquire,
                "multimem: st must be weak, relaxed or release");
  static_assert(kInstruction != Instruction::red || kConsistency == Consistency::relaxed ||
                    kConsistency == Consistency::release,
                "multimem: red must be relaxed or release");
  static_assert((kConsistency == Consistency::weak) == (kScope == Scope::none),
                "multimem: weak takes Scope::none, and every other consistency needs a scope");

  static constexpr Text text = text_of<T, Sum>(kInstruction, kCount, kWidth, kOp, kScope, kConsistency);
};

// One statement serves every form: the assembler drops the moves of the words that a form leaves unused.
template <class AnyForm, class Values>
MATMUX_DEVICE Values load(const void* address) {
  u32 words[4];
  asm volatile(
      "{ .reg .b32 w<4>; .reg .b64 at; cvta.to.global.u64 at, %4; %5"
      "mov.b32 %0, w0; mov.b32 %1, w1; mov.b32 %2, w2; mov.b32 %3, w3; }"
      : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
      : "l"(address), "C"(Spelled<AnyForm, 0>::letters)
      : "memory");
  Values values;
  memcpy(&values, words, sizeof values);
  return values;
}

template <class AnyForm, class Values>
MATMUX_DEVICE void send(void* address, const Values& values) {
  u32 words[4] = {};
  memcpy(words, &values, sizeof values);
  asm volatile(
      "{ .reg .b32 w<4>; .reg .b64 at; cvta.to.global.u64 at, %4; "
      "mov.b32 w0, %0; mov.b32 w1, %1; mov.b32 w2, %2; mov.b32 w3, %3; %5}"
      :
      : "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "l"(address),
        "C"(Spelled<AnyForm, 0>::letters)
      : "memory");
}

/// A number of values that fills no whole register is left unpacked, for Form to refuse.
template <class T, int kSize>
constexpr int kWidthFor = kSize % kPacked<T> == 0 ? kPacked<T> : 1;

template <Instruction kInstruction, class T, int kSize, Op kOp, Scope kScope, Consistency kConsistency,
          class Sum = T>
using PackedForm =
    Form<kInstruction, T, kSize / kWidthFor<T, kSize>, kWidthFor<T, kSize>, kOp, kScope, kConsistency, Sum>;

}  // namespace detail

/// Reduces, over all the GPUs, kCount registers of kWidth values each.
template <class T, int kCount, int kWidth, Op kOp, Scope kScope, Consistency kConsistency,
          class Sum = WidestSum<T, kOp>>
MATMUX_DEVICE Vec<kCount, Vec<kWidth, T>> ld_reduce(const T* address) {
  using Form =
      detail::Form<detail::Instruction::ld_reduce, T, kCount, kWidth, kOp, kScope, kConsistency, Sum>;
  return detail::load<Form, Vec<kCount, Vec<kWidth, T>>>(address);
}

/// Reduces kSize values, packed into 32-bit registers.
template <class T, int kSize, Op kOp, Scope kScope, Consistency kConsistency, class Sum = WidestSum<T, kOp>>
MATMUX_DEVICE Vec<kSize, T> ld_reduce(const T* address) {
  using Form = detail::PackedForm<detail::Instruction::ld_reduce, T, kSize, kOp, kScope, kConsistency, Sum>;
  return detail::load<Form, Vec<kSize, T>>(address);
}

/// Stores on every GPU.
template <Scope kScope, Consistency kConsistency, class T, int kCount, int kWidth>
MATMUX_DEVICE void st(T* address, const Vec<kCount, Vec<kWidth, T>>& values) {
  detail::send<detail::Form<detail::Instruction::st, T, kCount, kWidth, Op::add, kScope, kConsistency>>(
      address, values);
}

template <Scope kScope, Consistency kConsistency, class T, int kSize>
MATMUX_DEVICE void st(T* address, const Vec<kSize, T>& values) {
  detail::send<detail::PackedForm<detail::Instruction::st, T, kSize, Op::add, kScope, kConsistency>>(address,
                                                                                                     values);
}

/// Combines the values with those in every GPU's memory, atomically.
template <Op kOp, Scope kScope, Consistency kConsistency, class T, int kCount, int kWidth>
MATMUX_DEVICE void red(T* address, const Vec<kCount, Vec<kWidth, T>>& values) {
  detail::send<detail::Form<detail::Instruction::red, T, kCount, kWidth, kOp, kScope, kConsistency>>(address,
                                                                                                     values);
}

template <Op kOp, Scope kScope, Consistency kConsistency, class T, int kSize>
MATMUX_DEVICE void red(T* address, const Vec<kSize, T>& values) {
  detail::send<detail::PackedForm<detail::Instruction::red, T, kSize, kOp, kScope, kConsistency>>(address,
                                                                                                  values);
}

}  // namespace matmux::multimem
