#pragma once

#include <string>

#include "matmux/device/common/strided.hpp"
#include "matmux/view.hpp"

namespace matmux::cpu {

/// A part of an operand, with the scales that change along K.
struct Piece {
  ConstView values;
  Strided<const void> scales;  ///< of the whole operand, or null
  std::int64_t rows_a_scale, cols_a_scale;
  std::int64_t first_row = 0, first_col = 0;
  PackedMatrix
      packed{};  ///< The whole of a packed b, of which `values` then has only the shape and the form.

  [[nodiscard]] Piece block(std::int64_t row, std::int64_t col, std::int64_t rows, std::int64_t cols) const {
    return {values.block(row, col, rows, cols),
            scales,
            rows_a_scale,
            cols_a_scale,
            first_row + row,
            first_col + col,
            packed};
  }

  [[nodiscard]] Piece transposed() const {
    return {values.transposed(),
            {scales.data, scales.col_stride, scales.row_stride},
            cols_a_scale,
            rows_a_scale,
            first_col,
            first_row,
            packed};
  }
};

/// The floats from one row of a tile or panel to the next. The kernels write whole vectors, and an odd number
/// of cache lines keeps the rows out of each other's cache sets.
constexpr std::int64_t pitch_for(std::int64_t cols) { return round_up(cols, 64) + 16; }

/// tile += a @ b on the calling thread, `depth` of K at a time. The tile is f32 or i32, in rows of
/// pitch_for().
void add_product(const View& tile, const Piece& a, const Piece& b, int depth);

/// The vector instructions that add_product uses on this machine.
std::string instruction_set();

}  // namespace matmux::cpu
