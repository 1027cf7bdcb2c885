#pragma once

#include "matmux/context.hpp"
#include "matmux/error.hpp"
#include "matmux/options.hpp"
#include "matmux/plan.hpp"
#include "matmux/precompile.hpp"
#include "matmux/view.hpp"

namespace matmux {

/// c = scale_a * scale_b * (a @ b), summed in FP32 and rounded once. a is (M,K), b is (K,N) and c is (M,N),
/// with any strides, in the memory of the context's device. The tuned case is e4m3 with b stored (N,K).
///
/// On a GPU the call is enqueued on options.stream, and can be captured in a graph. It allocates no device
/// memory and copies no operand. Bad arguments throw Error before anything is written.
void matmul(const View& c, const ConstView& a, const ConstView& b, const Context& context,
            const Options& options = {});

std::string_view version();

}  // namespace matmux
