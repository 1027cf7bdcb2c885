#pragma once

namespace matmux::cpu {

/// Up to so many rows, widening b again for each few of them costs less than laying it out in a panel.
constexpr int kMostDottedRows = 8;

}  // namespace matmux::cpu
