// What the planning and the launching of moe() must agree on.
#pragma once

#include "matmux/moe.hpp"

namespace matmux {

/// A matrix in scratch memory. Its rows are aligned for any kernel.
inline View scratch_matrix(void* data, DType type, std::int64_t rows, std::int64_t cols) {
  return {data, type, rows, cols, round_up(cols, 32 / size_of(type))};
}

/// The scales of a quantised input. Those that are gathered stay together by row, and others by K block,
/// which is how the kernels read them fastest.
inline View scratch_scales(void* data, const Problem& product, std::int64_t rows) {
  const std::int64_t cols = product.a.block_scaled ? ceil_div(product.k, kScaleBlock) : 1;
  return product.grouping == Grouping::gathered ? View{data, DType::f32, rows, cols}
                                                : View{data, DType::f32, cols, rows}.transposed();
}

/// One projection's scale, bias and epilogue, as matmul() would take them.
Options product_options(const Experts& experts, const MoeOptions& options, bool is_gate_up);

}  // namespace matmux
