// Loads operands of any type and layout into vectors of FP32, and into panels. Highway includes this once
// for each instruction set.
#if defined(MATMUX_CPU_WIDEN_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef MATMUX_CPU_WIDEN_INL
#undef MATMUX_CPU_WIDEN_INL
#else
#define MATMUX_CPU_WIDEN_INL
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <bit>
#include <type_traits>

#include "backend/cpu/prefetcher.hpp"
#include "backend/cpu/tile.hpp"

/// For a lambda whose vectors must stay in registers.
#define MATMUX_INLINED_LAMBDA HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace matmux::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using std::int64_t;
using Floats = hn::CappedTag<float, 16>;
using Halves = hn::Rebind<std::uint16_t, Floats>;
using Words = hn::RebindToUnsigned<Floats>;
using Integers = hn::RebindToSigned<Floats>;
using Vector = hn::Vec<Floats>;
using Bits = hn::Vec<Words>;

constexpr int64_t kLanes = hn::MaxLanes(Floats());
constexpr bool kHas32Registers = HWY_ARCH_X86 ? HWY_TARGET <= HWY_AVX3 : HWY_TARGET != HWY_SCALAR;

HWY_INLINE Bits bits(u32 value) { return hn::Set(Words(), value); }
HWY_INLINE Vector as_floats(Bits value) { return hn::BitCast(Floats(), value); }
HWY_INLINE Bits select_bits(Bits mask, Bits yes, Bits no) {
  return hn::Or(hn::And(mask, yes), hn::AndNot(mask, no));
}

HWY_INLINE auto load_widened(const float* from) { return hn::LoadU(Floats(), from); }

HWY_INLINE auto load_widened(const Bf16* from) {
  const auto words = hn::PromoteTo(Words(), hn::LoadU(Halves(), &from->bits));
  return hn::BitCast(Floats(), hn::ShiftLeft<16>(words));
}

/// Not every instruction set's FP16 conversion keeps infinities and NaNs, but those that are fast do.
constexpr bool kHasHalfConversion =
    HWY_TARGET <= HWY_AVX2 || (HWY_ARCH_ARM_A64 && HWY_TARGET != HWY_EMU128 && HWY_TARGET != HWY_SCALAR);

HWY_INLINE auto from_half_bits(hn::Vec<Halves> bits) {
  return hn::PromoteTo(Floats(), hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), bits));
}

HWY_INLINE auto load_widened(const F16* from) { return from_half_bits(hn::LoadU(Halves(), &from->bits)); }
HWY_INLINE auto load_widened(const E5m2* from) {
  const auto bytes = hn::LoadU(hn::Rebind<std::uint8_t, Floats>(), &from->bits);
  return from_half_bits(hn::ShiftLeft<8>(hn::PromoteTo(Halves(), bytes)));
}

/// With a zero above its exponent, an e4m3 is the FP16 of 1/256 its value. Only the NaN's all-ones carry
/// into that bit when one is added, and that makes it an FP16 NaN.
HWY_INLINE auto load_widened(const E4m3* from) {
  const Halves d;
  const auto bytes = hn::LoadU(hn::Rebind<std::int8_t, Floats>(), reinterpret_cast<const std::int8_t*>(from));
  const auto extended = hn::ShiftLeft<7>(hn::BitCast(d, hn::PromoteTo(hn::RebindToSigned<Halves>(), bytes)));
  const auto top_of_exponent = hn::Set(d, 0x4000);
  const auto number = hn::AndNot(top_of_exponent, extended);
  const auto carry = hn::And(hn::Add(number, hn::Set(d, 0x80)), top_of_exponent);
  return hn::Mul(from_half_bits(hn::Or(number, carry)), hn::Set(Floats(), 256));
}

HWY_INLINE auto load_widened(const Int8* from) {
  return hn::ConvertTo(Floats(),
                       hn::PromoteTo(Integers(), hn::LoadU(hn::Rebind<std::int8_t, Floats>(), from)));
}

template <class In>
constexpr bool kHasVectorLoad =
    std::is_same_v<In, float> || std::is_same_v<In, Bf16> || std::is_same_v<In, Int8> ||
    (kHasHalfConversion && (std::is_same_v<In, F16> || std::is_same_v<In, E4m3> || std::is_same_v<In, E5m2>));

/// FP32 holds a sum of so many INT8 products exactly.
constexpr int kExactDepth = (1 << 24) / (128 * 128);

/// Rows of 32-bit words. A word is one FP32, or several narrower neighbours along K.
struct Panel {
  float* data;
  int64_t pitch;

  template <class Element = float>
  [[nodiscard]] Element* row(int64_t index) const {
    return reinterpret_cast<Element*>(data + index * pitch);
  }
  [[nodiscard]] Panel from(int64_t down, int64_t across) const { return {row(down) + across, pitch}; }
};

// The narrowing stores are exact, since they are given only values that their type holds.
HWY_INLINE void store_as(float* to, Vector values) { hn::Store(values, Floats(), to); }

HWY_INLINE void store_as(Bf16* to, Vector values) {
  hn::StoreU(hn::TruncateTo(Halves(), hn::ShiftRight<16>(hn::BitCast(Words(), values))), Halves(), &to->bits);
}

HWY_INLINE void store_as(Int8* to, Vector values) {
  const hn::Rebind<std::int8_t, Floats> d;
  hn::StoreU(hn::DemoteTo(d, hn::ConvertTo(Integers(), values)), d, to);
}

/// Treats the vectors as one array, and moves its even elements to the first half and its odd ones to the
/// second, kRounds times. Each round rotates the bits of an element's index right by one, so a few rounds
/// make any transposition.
template <int kRounds, class D, int64_t kCount>
HWY_INLINE void unzip([[maybe_unused]] D d, hn::Vec<D> (&vectors)[kCount]) {
  if constexpr (kRounds > 0) {
    hn::Vec<D> unzipped[kCount];
#pragma GCC unroll 8
    for (int64_t i = 0; i < kCount / 2; ++i) {
#if HWY_TARGET == HWY_SCALAR
      unzipped[i] = vectors[2 * i];
      unzipped[kCount / 2 + i] = vectors[2 * i + 1];
#else
      unzipped[i] = hn::ConcatEven(d, vectors[2 * i + 1], vectors[2 * i]);
      unzipped[kCount / 2 + i] = hn::ConcatOdd(d, vectors[2 * i + 1], vectors[2 * i]);
#endif
    }
#pragma GCC unroll 16
    for (int64_t i = 0; i < kCount; ++i) vectors[i] = unzipped[i];
    unzip<kRounds - 1>(d, vectors);
  }
}

/// Converts a square whose columns are contiguous.
template <class In, class Out>
HWY_INLINE void transpose_square(const In* from, int64_t col_stride, const Panel to, int64_t col) {
  Vector square[kLanes];
#pragma GCC unroll 16
  for (int64_t i = 0; i < kLanes; ++i) square[i] = load_widened(from + i * col_stride);
  unzip<std::countr_zero(unsigned{kLanes})>(Floats(), square);
#pragma GCC unroll 16
  for (int64_t i = 0; i < kLanes; ++i) store_as(to.row<Out>(i) + col, square[i]);
}

/// Converts the corner that whole vectors can reach, and returns its rows and columns.
template <class In, class Out>
std::array<int64_t, 2> convert_vectors(const ConstView values, const Panel to) {
  const auto* from = static_cast<const In*>(values.data);
  const int64_t cols = values.cols / kLanes * kLanes;
  if (values.col_stride == 1) {
    // Elements that keep their type are copied a whole register at a time.
    constexpr int64_t copied = std::is_same_v<In, Out> ? kLanes * 4 / sizeof(In) : 0;
    for (int64_t row = 0; row < values.rows; ++row) {
      const In* in = from + row * values.row_stride;
      Out* out = to.row<Out>(row);
      int64_t col = 0;
      for (; copied > 0 && col + copied <= cols; col += copied) {
        store_as(reinterpret_cast<float*>(out + col), load_widened(reinterpret_cast<const float*>(in + col)));
      }
      for (; col < cols; col += kLanes) {
        store_as(out + col, load_widened(in + col));
      }
    }
    return {values.rows, cols};
  }
  const int64_t rows = values.row_stride == 1 ? values.rows / kLanes * kLanes : 0;
  for (int64_t col = 0; col < cols; col += kLanes) {
    for (int64_t row = 0; row < rows; row += kLanes)
      transpose_square<In, Out>(from + row + col * values.col_stride, values.col_stride, to.from(row, 0),
                                col);
  }
  return {rows, cols};
}

template <class In, class Out>
HWY_NOINLINE void convert_as(const ConstView& values, const Panel to) {
  std::array<int64_t, 2> done{};
  if constexpr (kHasVectorLoad<In>) done = convert_vectors<In, Out>(values, to);
  const auto* from = static_cast<const In*>(values.data);
  for (int64_t row = done[1] == values.cols ? done[0] : 0; row < values.rows; ++row) {
    for (int64_t col = row < done[0] ? done[1] : 0; col < values.cols; ++col)
      to.row<Out>(row)[col] =
          from_float<Out>(to_float(from[row * values.row_stride + col * values.col_stride]));
  }
}

/// Calls `function` with a zero of the type behind an operand's. Validation keeps INT32 from being one.
template <class Function>
auto with_input_type(DType type, const Function& function) {
  return with_element_type(type, [&](auto zero) {
    return function(std::conditional_t<std::is_same_v<decltype(zero), int>, float, decltype(zero)>{});
  });
}

/// Copies a matrix into a panel of Out, which must hold every value of the matrix's type.
template <class Out>
void fill_panel(const ConstView& values, const Panel to) {
  with_input_type(values.type, [&]<class In>(In) {
    constexpr bool fits = std::is_same_v<In, Out> || sizeof(In) < sizeof(Out);
    if constexpr (fits) convert_as<In, Out>(values, to);
  });
}

}  // namespace matmux::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
