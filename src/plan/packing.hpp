// What the planner makes of a packed weight.
#pragma once

#include "matmux/view.hpp"

namespace matmux {

/// How a packed weight enters a product.
struct Decoding {
  /// a's own type where the weights fit its range, and otherwise FP32, in which only the general kernels
  /// multiply.
  DType type;
  /// The weights are decoded times 2^-shift, which the epilogue undoes.
  int shift;
};

Decoding decoding_for(const PackedForm& form, DType a);

/// The memory that an operand takes for each element, with its scales.
double bytes_per_element(const Operand& operand);

}  // namespace matmux
