#pragma once

#include <string>

#include "matmux/device/common/strided.hpp"
#include "matmux/view.hpp"

namespace matmux::cpu {

/// Some rows of a, or columns of b, over a part of K that starts at a multiple of 128.
struct Lines {
  ConstView values;
  Strided<const void> scales;  ///< of the whole operand; null unless they change along K
  int lines_a_scale;
  std::int64_t first_line, first_k;
};

/// tile = a @ b^T on the calling thread, `depth` of K at a time. The tile has contiguous rows of f32 or i32.
void sum_tile(const View& tile, const Lines& a, const Lines& b, int depth);

/// The vector instructions that sum_tile uses on this machine.
std::string instruction_set();

}  // namespace matmux::cpu
