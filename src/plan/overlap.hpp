// Whether views share memory. The views are not empty, and their spans fit in 62 bits.
#pragma once

#include "matmux/view.hpp"

namespace matmux {

/// Exact: whether two elements of the view have one address.
bool overlaps_itself(const ConstView& view);

/// False only if the views share no byte. Blocks cut from one matrix are told apart, however they interleave.
bool may_overlap(const ConstView& x, const ConstView& y);

}  // namespace matmux
