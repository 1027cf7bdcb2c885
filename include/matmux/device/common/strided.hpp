#pragma once

#include "matmux/device/common/types.hpp"

namespace matmux {

/// A matrix as a kernel sees it, or a batch of them. Strides count elements; the element type is the kernel's
/// to know.
template <class Void>
struct Strided {
  Void* data;
  i64 row_stride;
  i64 col_stride;
  i64 batch_stride = 0;

  [[nodiscard]] MATMUX_FN i64 offset(i64 row, i64 col, i64 matrix) const {
    return row * row_stride + col * col_stride + matrix * batch_stride;
  }

  template <class T>
  [[nodiscard]] MATMUX_FN T* at(i64 row, i64 col, i64 matrix = 0) const {
    return static_cast<T*>(data) + offset(row, col, matrix);
  }

  [[nodiscard]] MATMUX_FN Void* at(DType type, i64 row, i64 col, i64 matrix = 0) const {
    using Byte = conditional_t<is_same_v<Void, void>, char, const char>;
    return static_cast<Byte*>(data) + offset(row, col, matrix) * size_of(type);
  }

  /// Of a matrix of BF16, FP16 or FP32.
  [[nodiscard]] MATMUX_FN float read(DType type, i64 row, i64 col, i64 matrix = 0) const {
    if (type == DType::f32) return *at<const float>(row, col, matrix);
    const u16 bits = *at<const u16>(row, col, matrix);
    return type == DType::bf16 ? to_float(Bf16{bits}) : to_float(F16{bits});
  }
};

}  // namespace matmux
