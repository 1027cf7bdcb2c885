#pragma once

#include "matmux/device/common/base.hpp"

namespace matmux {

/// A matrix as a kernel sees it. Strides count elements; the element type is the kernel's to know.
template <class Void>
struct Strided {
  Void* data;
  i64 row_stride;
  i64 col_stride;

  template <class T>
  [[nodiscard]] MATMUX_FN T* at(i64 row, i64 col) const {
    return static_cast<T*>(data) + (row * row_stride + col * col_stride);
  }
};

}  // namespace matmux
