#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include "matmux/device/common/numeric.hpp"

namespace matmux {

/// e4m3 and e5m2 are the OCP formats: PyTorch's float8_e4m3fn and float8_e5m2.
enum class DType { e4m3, e5m2, bf16, f16, f32 };

inline constexpr std::array kDTypes{DType::e4m3, DType::e5m2, DType::bf16, DType::f16, DType::f32};
inline constexpr std::array kOutputDTypes{DType::bf16, DType::f16, DType::f32};

/// Calls `function` with a zero of the C++ type behind `type`.
template <class Function>
constexpr decltype(auto) with_element_type(DType type, Function&& function) {
  switch (type) {
    case DType::e4m3: return function(E4m3{});
    case DType::e5m2: return function(E5m2{});
    case DType::bf16: return function(Bf16{});
    case DType::f16: return function(F16{});
    case DType::f32: break;
  }
  return function(float{});
}

template <class T>
consteval DType dtype_of() {
  for (const DType type : kDTypes) {
    if (with_element_type(type, [](auto zero) { return std::is_same_v<const T, const decltype(zero)>; }))
      return type;
  }
  throw "the element type must be E4m3, E5m2, Bf16, F16 or float";
}

constexpr std::int64_t size_of(DType type) {
  return with_element_type(type, [](auto zero) { return static_cast<std::int64_t>(sizeof zero); });
}

constexpr bool is_fp8(DType type) { return type == DType::e4m3 || type == DType::e5m2; }

/// The input's type, or BF16 for FP8.
constexpr DType default_output(DType input) { return is_fp8(input) ? DType::bf16 : input; }

std::string_view name_of(DType type);

/// Takes name_of()'s names and PyTorch's, in any letter case.
DType parse_dtype(std::string_view name);

}  // namespace matmux
