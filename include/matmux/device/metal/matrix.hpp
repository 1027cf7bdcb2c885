// Elements of a Matrix, at 64-bit offsets.
#pragma once

#include <metal_stdlib>

#include "matmux/device/metal/params.hpp"

namespace matmux::m5 {

template <class T>
MATMUX_FN device T* at(constant Matrix& matrix, i64 row, i64 col) {
  return reinterpret_cast<device T*>(matrix.data) + (row * matrix.row_stride + col * matrix.col_stride);
}

MATMUX_FN float read(constant Matrix& matrix, i64 row, i64 col) {
  switch (matrix.format) {
    case kF16: return float(*at<half>(matrix, row, col));
    case kBf16: return float(*at<bfloat>(matrix, row, col));
    case kF32: return *at<float>(matrix, row, col);
    default: return matrix.if_absent;
  }
}

/// Rounds to nearest, ties to even.
MATMUX_FN void write(constant Matrix& matrix, i64 row, i64 col, float value) {
  switch (matrix.format) {
    case kF16: *at<half>(matrix, row, col) = half(value); break;
    case kBf16: *at<bfloat>(matrix, row, col) = bfloat(value); break;
    default: *at<float>(matrix, row, col) = value;
  }
}

MATMUX_FN int read_integer(constant Matrix& matrix, i64 row, i64 col) {
  return matrix.format == kI8 ? *at<Int8>(matrix, row, col) : *at<int>(matrix, row, col);
}

MATMUX_FN void write(constant Matrix& matrix, i64 row, i64 col, int value) {
  if (matrix.format == kI8)
    *at<Int8>(matrix, row, col) = Int8(value);
  else
    *at<int>(matrix, row, col) = value;
}

/// A named buffer in a hook's text: x(row, col), or x[i] along a buffer of one row or one column. Value is
/// float or int.
template <class Value>
struct NamedBuffer {
  struct Reference {
    constant Matrix* matrix;
    i64 row, col;

    operator Value() const thread {
      if constexpr (is_same_v<Value, int>)
        return read_integer(*matrix, row, col);
      else
        return read(*matrix, row, col);
    }
    void operator=(Value value) const thread { write(*matrix, row, col, value); }
    void operator=(const thread Reference& other) const thread { write(*matrix, row, col, Value(other)); }
  };

  constant Matrix* matrix;  ///< the stride along an extent of 1 is zero

  Reference operator()(i64 row, i64 col) const thread { return {matrix, row, col}; }
  Reference operator[](i64 i) const thread { return {matrix, i, i}; }
};

}  // namespace matmux::m5
