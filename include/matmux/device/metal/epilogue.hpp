#pragma once

#include "matmux/device/metal/matrix.hpp"

namespace matmux::m5 {

/// `col` counts b's columns.
MATMUX_FN float linear(constant EpilogueParams& p, i64 row, i64 col, float sum) {
  return formula::linear(sum, read(p.scale_a, row, 0), read(p.scale_b, 0, col), p.bias.format != kAbsent,
                         read(p.bias, 0, col));
}

/// Takes one element from its whole sum to c, or to the sink. `up_sum` counts only under swiglu.
template <class Hooks>
MATMUX_FN void finish(constant EpilogueParams& p, i64 row, i64 col, float sum, float up_sum) {
  const float up = p.is_gated ? linear(p, row, p.n + col, up_sum) : 0;
  const float activated = formula::activate(Activation(p.activation), linear(p, row, col, sum), up);
  const float y = formula::finish(activated, p.residual.format != kAbsent, read(p.residual, row, col),
                                  read(p.out_scale, 0, 0));
  Hooks::store(p, row, col, y);
}

}  // namespace matmux::m5
