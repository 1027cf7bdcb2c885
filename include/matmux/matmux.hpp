#pragma once

#include "matmux/communicator.hpp"
#include "matmux/context.hpp"
#include "matmux/error.hpp"
#include "matmux/hooks.hpp"
#include "matmux/linear.hpp"
#include "matmux/moe.hpp"
#include "matmux/options.hpp"
#include "matmux/pack.hpp"
#include "matmux/plan.hpp"
#include "matmux/precompile.hpp"
#include "matmux/quantize.hpp"
#include "matmux/rehearsal.hpp"
#include "matmux/tune.hpp"
#include "matmux/view.hpp"

namespace matmux {

/// c = (activation(scale_a * scale_b * (a @ b) + bias) + residual) * out_scale, summed in FP32 (INT32 for
/// INT8) and rounded once. a is (M,K), b is (K,N) and c is (M,N), with any strides, in the memory of the
/// context's device. The tuned case has b stored (N,K).
///
/// Where c is a batch, so are a, b, the scales, the bias and the residual, unless all its matrices share one.
/// With options.offsets, only b and its scale and bias are batches.
///
/// On a GPU the call is enqueued on options.stream, and can be captured in a graph. Bad arguments throw Error
/// before anything is written.
inline void matmul(const View& c, const ConstView& a, const ConstView& b, const Context& context,
                   const Options& options = {}) {
  detail::matmul(c, a, b, context, options, nullptr);
}

std::string_view version();

}  // namespace matmux
