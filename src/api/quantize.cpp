#include <cmath>

#include "api/state.hpp"
#include "plan/validate.hpp"
#include "support/fail.hpp"

namespace matmux {
namespace {

void check_arguments(const View& q, const View& scale, const ConstView& x, const QuantizeOptions& options) {
  const Argument values{"quantize", "q", q};
  const Argument scales{"quantize", "scale", scale};
  const Argument input{"quantize", "x", x};
  const Argument weight{"quantize", "norm_weight", options.norm_weight.value_or(ConstView{})};
  for (const Argument& argument : {values, scales, input, weight}) argument.require_addressable();
  if (options.prefetch)
    Argument{"quantize", "prefetch", *options.prefetch}.require_addressable(Takes::batch_or_packed);
  values.require_type({DType::e4m3, DType::e5m2, DType::e4m3fnuz, DType::e5m2fnuz, DType::i8});
  scales.require_type({DType::f32});
  for (const Argument& argument : {input, weight})
    argument.require_type({DType::bf16, DType::f16, DType::f32});

  if (options.static_scale && options.granularity != Granularity::tensor) {
    fail(ErrorKind::argument,
         "quantize: a static scale is for the whole tensor, but the granularity is finer");
  }
  values.require_shape(x.rows, x.cols);
  scales.require_shape(options.granularity == Granularity::tensor ? 1 : x.rows,
                       options.granularity == Granularity::group ? ceil_div(x.cols, kScaleBlock) : 1);
  if (options.norm_weight) weight.require_shape(1, x.cols);
  for (const Argument& output : {values, scales}) {
    output.require_distinct_elements();
    output.require_apart_from(input);
    output.require_apart_from(weight);
  }
  values.require_apart_from(scales);

  if (!std::isfinite(options.epsilon) || options.epsilon < 0) {
    fail(ErrorKind::argument, "quantize: epsilon must be finite and not negative, but it is {}",
         options.epsilon);
  }
}

}  // namespace

void quantize(const View& q, const View& scale, const ConstView& x, const Context& context,
              const QuantizeOptions& options) {
  check_arguments(q, scale, x, options);
  // Even with no rows a GPU launches the kernel, because its wait is what makes constant_b safe for the next
  // call.
  if (scale.empty() && context.device().platform != Platform::cuda) return;
  const ConstView weight = options.norm_weight.value_or(ConstView{});
  // One row is its own tensor, and then one pass finds the scale.
  const bool is_one_token =
      options.granularity == Granularity::tensor && !options.static_scale && x.rows == 1;
  const Quantization form{.in = x.type,
                          .out = q.type,
                          .granularity = is_one_token ? Granularity::token : options.granularity,
                          .is_static = options.static_scale,
                          .normalizes = options.norm_weight.has_value(),
                          .norm_weight = weight.type,
                          .is_aligned = x.cols % 8 == 0 && has_rows_aligned_to(x, 16) &&
                                        has_rows_aligned_to(weight, 16) && has_rows_aligned_to(q, 8)};
  detail::backend_of(context).quantize({q, scale, x, options, form});
}

}  // namespace matmux
