// The shaders' text: the kernel templates, and the few lines that instantiate one.
#pragma once

#include "jit/compiler.hpp"
#include "matmux/plan.hpp"

namespace matmux::metal {

/// Whether the kernel is compiled for a b that is contiguous along K, and not along N.
inline bool b_is_n_by_k(const Problem& problem) {
  return problem.b.layout == Layout::k_major || problem.b.layout == Layout::k_major_unaligned;
}

jit::Source product_source(const Plan& plan);
jit::Source reducer_source(const Problem& problem);

}  // namespace matmux::metal
