#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "matmux/dtype.hpp"

namespace matmux {

/// What pack() knows of a weight, beside its bytes. It is plain data, which may be copied with them.
struct PackedForm {
  Packing packing{};
  int group = 0;
  int n = 0, k = 0;
  // The range of the scales, which decides whether the weights can be decoded to a 16-bit type.
  short least_exponent = 0, greatest_exponent = 0;
  bool has_negative_scale = false;
};

/// A matrix in memory that someone else owns, or a batch of them. Strides count elements, and may be negative
/// or zero.
template <class Void>
struct BasicView {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;

  Void* data = nullptr;
  DType type = DType::f32;
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  std::int64_t row_stride = cols;
  std::int64_t col_stride = 1;
  std::int64_t batch = 1;
  std::int64_t batch_stride = 0;
  /// Set in the views that pack() makes. Those can be transposed, and a batch of them taken apart, but not
  /// cut.
  PackedForm packed{};

  [[nodiscard]] bool empty() const { return rows == 0 || cols == 0 || batch == 0; }
  [[nodiscard]] bool is_packed() const { return packed.packing.is_packed(); }

  [[nodiscard]] Void* address(std::int64_t row, std::int64_t col) const {
    return static_cast<Byte*>(data) + (row * row_stride + col * col_stride) * size_of(type);
  }

  /// A weight stored (N,K) is passed as `weight.transposed()`.
  [[nodiscard]] BasicView transposed() const {
    return {data, type, cols, rows, col_stride, row_stride, batch, batch_stride, packed};
  }

  /// One of a batch.
  [[nodiscard]] BasicView matrix(std::int64_t index) const {
    return {static_cast<Byte*>(data) + index * batch_stride * size_of(type),
            type,
            rows,
            cols,
            row_stride,
            col_stride,
            1,
            batch_stride,
            packed};
  }

  [[nodiscard]] BasicView block(std::int64_t row, std::int64_t col, std::int64_t height,
                                std::int64_t width) const {
    return {address(row, col), type, height, width, row_stride, col_stride, batch, batch_stride, packed};
  }

  template <std::same_as<const void> Const>
  // NOLINTNEXTLINE(google-explicit-constructor): adds const, as a pointer does
  operator BasicView<Const>() const {
    return {data, type, rows, cols, row_stride, col_stride, batch, batch_stride, packed};
  }
};

using View = BasicView<void>;
using ConstView = BasicView<const void>;

/// A packed row-major matrix.
template <class T>
auto view(T* data, std::int64_t rows, std::int64_t cols) {
  return std::conditional_t<std::is_const_v<T>, ConstView, View>{data, dtype_of<T>(), rows, cols};
}

/// Copies `from * factor` between matrices of one shape in host memory, rounding as from_float() does.
void convert(const View& to, const ConstView& from, float factor = 1);

}  // namespace matmux
