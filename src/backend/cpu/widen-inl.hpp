// Turns a piece of any type and layout into rows of FP32. Highway includes this once for each instruction
// set.
#if defined(MATMUX_CPU_WIDEN_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef MATMUX_CPU_WIDEN_INL
#undef MATMUX_CPU_WIDEN_INL
#else
#define MATMUX_CPU_WIDEN_INL
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <type_traits>

#include "backend/cpu/tile.hpp"

HWY_BEFORE_NAMESPACE();
namespace matmux::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using std::int64_t;
using Floats = hn::CappedTag<float, 16>;
using Halves = hn::Rebind<std::uint16_t, Floats>;
using Vector = hn::Vec<Floats>;

constexpr int64_t kLanes = hn::MaxLanes(Floats());
constexpr int kRowsAhead = 6;

HWY_INLINE auto load_widened(const float* from) { return hn::LoadU(Floats(), from); }

HWY_INLINE auto load_widened(const Bf16* from) {
  const auto words = hn::PromoteTo(hn::RebindToUnsigned<Floats>(), hn::LoadU(Halves(), &from->bits));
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
  return hn::ConvertTo(Floats(), hn::PromoteTo(hn::RebindToSigned<Floats>(),
                                               hn::LoadU(hn::Rebind<std::int8_t, Floats>(), from)));
}

template <class In>
constexpr bool kHasVectorLoad = std::is_same_v<In, float> || std::is_same_v<In, Bf16> ||
                                std::is_same_v<In, Int8> ||
                                (kHasHalfConversion && (std::is_same_v<In, F16> || std::is_same_v<In, E4m3> ||
                                                        std::is_same_v<In, E5m2>));

/// Rows of FP32.
struct Panel {
  float* data;
  int64_t pitch;

  [[nodiscard]] float* row(int64_t index) const { return data + index * pitch; }
};

/// Widens a square whose columns are contiguous. Each round of unzipping moves one bit of the lane's index
/// into the vector's.
template <class In>
HWY_INLINE void widen_square(const In* from, int64_t col_stride, const Panel to) {
  const Floats d;
  Vector square[kLanes];
#pragma GCC unroll 16
  for (int64_t i = 0; i < kLanes; ++i) square[i] = load_widened(from + i * col_stride);
#if HWY_TARGET != HWY_SCALAR
#pragma GCC unroll 4
  for (int64_t bit = 1; bit < kLanes; bit *= 2) {
    Vector unzipped[kLanes];
#pragma GCC unroll 8
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      unzipped[i] = hn::ConcatEven(d, square[2 * i + 1], square[2 * i]);
      unzipped[kLanes / 2 + i] = hn::ConcatOdd(d, square[2 * i + 1], square[2 * i]);
    }
#pragma GCC unroll 16
    for (int64_t i = 0; i < kLanes; ++i) square[i] = unzipped[i];
  }
#endif
#pragma GCC unroll 16
  for (int64_t i = 0; i < kLanes; ++i) hn::Store(square[i], d, to.row(i));
}

/// Widens the corner that whole vectors can reach, and returns its rows and columns.
template <class In>
std::array<int64_t, 2> widen_vectors(const ConstView values, const Panel to) {
  const auto* from = static_cast<const In*>(values.data);
  const int64_t cols = values.cols / kLanes * kLanes;
  if (values.col_stride == 1) {
    // Rows are too short for the hardware to see the next ones coming. Those may lie beyond the operand.
    const auto ahead = static_cast<std::uintptr_t>(values.row_stride) * sizeof(In) * kRowsAhead;
    for (int64_t row = 0; row < values.rows; ++row) {
      for (int64_t col = 0; col < cols; col += kLanes) {
        const In* run = from + row * values.row_stride + col;
        __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(run) + ahead), 0,
                           2);
        hn::Store(load_widened(run), Floats(), to.row(row) + col);
      }
    }
    return {values.rows, cols};
  }
  const int64_t rows = values.row_stride == 1 ? values.rows / kLanes * kLanes : 0;
  for (int64_t col = 0; col < cols; col += kLanes) {
    for (int64_t row = 0; row < rows; row += kLanes)
      widen_square(from + row + col * values.col_stride, values.col_stride, {to.row(row) + col, to.pitch});
  }
  return {rows, cols};
}

template <class In>
void widen_as(const ConstView values, const Panel to) {
  std::array<int64_t, 2> done{};
  if constexpr (kHasVectorLoad<In>) done = widen_vectors<In>(values, to);
  const auto* from = static_cast<const In*>(values.data);
  for (int64_t row = 0; row < values.rows; ++row) {
    for (int64_t col = row < done[0] ? done[1] : 0; col < values.cols; ++col)
      to.row(row)[col] = to_float(from[row * values.row_stride + col * values.col_stride]);
  }
}

/// Calls `function` with a zero of the type behind an operand's. Validation keeps INT32 from being one.
template <class Function>
auto with_input_type(DType type, const Function& function) {
  return with_element_type(type, [&](auto zero) {
    return function(std::conditional_t<std::is_same_v<decltype(zero), int>, float, decltype(zero)>{});
  });
}

/// Multiplies a panel, element by element, by the scales that cover `piece`.
inline void apply_scales(const Piece& piece, const Panel panel) {
  if (piece.scales.data == nullptr) return;
  for (int64_t row = 0; row < piece.values.rows; ++row) {
    const int64_t scale_row = (piece.first_row + row) / piece.rows_a_scale;
    float* values = panel.row(row);
    for (int64_t col = 0, block = piece.first_col / piece.cols_a_scale; col < piece.values.cols; ++block) {
      const float scale = *piece.scales.at<const float>(scale_row, block);
      const int64_t end = std::min(piece.values.cols, (block + 1) * piece.cols_a_scale - piece.first_col);
      for (; col < end; ++col) values[col] *= scale;
    }
  }
}

/// `piece` is (K,N), and starts at a multiple of 64 along K.
inline void widen_packed(const Piece& piece, const Panel to) {
  for (int64_t col = 0; col < piece.values.cols; ++col) {
    for (int64_t k = 0; k < piece.values.rows; k += kHalfDepth) {
      for (int pair = 0; pair < kPairs; ++pair) {
        float weights[8];
        piece.packed.decode(piece.values.packed.packing, piece.first_col + col, piece.first_row + k, pair,
                            weights);
        for (int i = 0; i < 8; ++i) {
          if (const int64_t row = k + k_in_unit(pair, 0, i); row < piece.values.rows)
            to.row(row)[col] = weights[i];
        }
      }
    }
  }
}

inline void widen(const Piece& piece, const Panel to) {
  if (piece.values.is_packed()) return widen_packed(piece, to);
  with_input_type(piece.values.type, [](auto zero) { return &widen_as<decltype(zero)>; })(piece.values, to);
  apply_scales(piece, to);
}

}  // namespace matmux::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
