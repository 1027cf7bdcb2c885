// The element types by name, for code that learns them only when it runs.
#pragma once

#include "matmux/device/common/numeric.hpp"

namespace matmux {

/// e4m3 and e5m2 are the OCP formats: PyTorch's float8_e4m3fn and float8_e5m2. The FNUZ formats are MI300's,
/// in which the same byte means another number.
enum class DType : u8 { e4m3, e5m2, bf16, f16, f32, i8, i32, e4m3fnuz, e5m2fnuz };

/// Calls `function` with a zero of the C++ type behind `type`.
template <class Function>
MATMUX_FN constexpr decltype(auto) with_element_type(DType type, Function&& function) {
  switch (type) {
    case DType::e4m3: return function(E4m3{});
    case DType::e5m2: return function(E5m2{});
    case DType::e4m3fnuz: return function(E4m3Fnuz{});
    case DType::e5m2fnuz: return function(E5m2Fnuz{});
    case DType::bf16: return function(Bf16{});
    case DType::f16: return function(F16{});
    case DType::i8: return function(Int8{});
    case DType::i32: return function(int{});
    case DType::f32: break;
  }
  return function(float{});
}

// clang-format off
template <DType kType>
using Element = conditional_t<kType == DType::e4m3, E4m3,
                conditional_t<kType == DType::e5m2, E5m2,
                conditional_t<kType == DType::e4m3fnuz, E4m3Fnuz,
                conditional_t<kType == DType::e5m2fnuz, E5m2Fnuz,
                conditional_t<kType == DType::bf16, Bf16,
                conditional_t<kType == DType::f16, F16,
                conditional_t<kType == DType::f32, float,
                conditional_t<kType == DType::i8, Int8, int>>>>>>>>;
// clang-format on

MATMUX_FN constexpr bool is_fnuz(DType type) { return type == DType::e4m3fnuz || type == DType::e5m2fnuz; }
MATMUX_FN constexpr bool is_fp8(DType type) {
  return type == DType::e4m3 || type == DType::e5m2 || is_fnuz(type);
}
MATMUX_FN constexpr bool is_integer(DType type) { return type == DType::i8 || type == DType::i32; }

MATMUX_FN constexpr int size_of(DType type) {
  return type == DType::f32 || type == DType::i32 ? 4 : type == DType::bf16 || type == DType::f16 ? 2 : 1;
}

}  // namespace matmux
