// The CPU's kernels, each of which adds a product to one tile of sums on the calling thread.
//
// Operands are converted in registers or in short panels, so no converted copy of a whole one ever exists.
// Highway compiles each kernel once for every instruction set, and picks one at run time.
#pragma once

#include <string>

#include "matmux/device/common/strided.hpp"
#include "matmux/view.hpp"

namespace matmux::cpu {

/// A part of an operand, as lines that run along K: rows of a, or columns of b.
struct Lines {
  ConstView values;            ///< (lines, K). Of a packed b, only the shape and the form count.
  Strided<const void> scales;  ///< The whole operand's block scales, or null.
  std::int64_t lines_per_scale;
  PackedMatrix packed{};  ///< The whole of a packed b. A part of it starts at a unit.
  std::int64_t first_line = 0, first_k = 0;

  [[nodiscard]] std::int64_t count() const { return values.rows; }
  [[nodiscard]] std::int64_t depth() const { return values.cols; }
  [[nodiscard]] bool has_scales() const { return scales.data != nullptr; }

  [[nodiscard]] Lines part(std::int64_t line, std::int64_t k, std::int64_t lines, std::int64_t length) const {
    return {values.block(line, k, lines, length),
            scales,
            lines_per_scale,
            packed,
            first_line + line,
            first_k + k};
  }

  [[nodiscard]] float scale_at(std::int64_t line, std::int64_t k) const {
    if (!has_scales()) return 1;
    return *scales.at<const float>((first_line + line) / lines_per_scale, (first_k + k) / kScaleBlock);
  }

  /// How many lines, from `line` on, have the same scales.
  [[nodiscard]] std::int64_t sharing_scale(std::int64_t line) const {
    return has_scales() ? min(count() - line, lines_per_scale - (first_line + line) % lines_per_scale)
                        : count() - line;
  }
};

/// The words from one row of a tile or panel to the next. The kernels write whole vectors, and an odd number
/// of cache lines keeps the rows out of each other's cache sets.
constexpr std::int64_t pitch_for(std::int64_t cols) { return round_up(cols, 64) + 16; }

// A tile is f32 or i32, aligned to a cache line, in rows of pitch_for().

/// For the few rows of decoding, where b is used only once and so is read where it lies. It returns false,
/// and does nothing, if the tile is too high or b's type or layout does not suit it.
bool add_few_rows(const View& tile, const Lines& a, const Lines& b);

/// For any shape and layout. It takes K in steps of at most `depth` 32-bit words, a multiple of 128. The
/// order of each sum depends only on `loop`, K and `depth`.
void add_outer_products(const View& tile, const Lines& a, const Lines& b, const Mainloop& loop, int depth);

/// The vector instructions that the kernels use on this machine.
std::string instruction_set();

}  // namespace matmux::cpu
