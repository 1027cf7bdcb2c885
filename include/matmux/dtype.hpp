#pragma once

#include <array>
#include <string_view>
#include <type_traits>

#include "matmux/device/common/kernel_spec.hpp"

namespace matmux {

inline constexpr std::array kInputDTypes{DType::e4m3, DType::e5m2, DType::bf16,     DType::f16,
                                         DType::f32,  DType::i8,   DType::e4m3fnuz, DType::e5m2fnuz};
inline constexpr std::array kFloatDTypes{DType::bf16, DType::f16,      DType::f32,     DType::e4m3,
                                         DType::e5m2, DType::e4m3fnuz, DType::e5m2fnuz};

template <class T>
constexpr DType dtype_of() {
  using Bare = std::remove_const_t<T>;
  if constexpr (std::is_same_v<Bare, E4m3>)
    return DType::e4m3;
  else if constexpr (std::is_same_v<Bare, E5m2>)
    return DType::e5m2;
  else if constexpr (std::is_same_v<Bare, E4m3Fnuz>)
    return DType::e4m3fnuz;
  else if constexpr (std::is_same_v<Bare, E5m2Fnuz>)
    return DType::e5m2fnuz;
  else if constexpr (std::is_same_v<Bare, Bf16>)
    return DType::bf16;
  else if constexpr (std::is_same_v<Bare, F16>)
    return DType::f16;
  else if constexpr (std::is_same_v<Bare, Int8>)
    return DType::i8;
  else if constexpr (std::is_same_v<Bare, int>)
    return DType::i32;
  else {
    static_assert(
        std::is_same_v<Bare, float>,
        "the element type must be E4m3, E5m2, their Fnuz twins, Bf16, F16, float, int8_t or int32_t");
    return DType::f32;
  }
}

/// The input's type; BF16 for FP8; and for INT8, BF16 if anything follows the sum, else INT32.
constexpr DType default_output(DType input, bool has_steps = false) {
  if (input == DType::i8) return has_steps ? DType::bf16 : DType::i32;
  return is_fp8(input) ? DType::bf16 : input;
}

std::string_view name_of(DType type);
std::string_view name_of(Activation activation);

/// Takes name_of()'s names and PyTorch's, in any letter case.
DType parse_dtype(std::string_view name);
Activation parse_activation(std::string_view name);

}  // namespace matmux
