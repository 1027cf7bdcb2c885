#include <cmath>

#include "api/state.hpp"
#include "plan/validate.hpp"
#include "support/fail.hpp"

namespace matmux {
namespace {

constexpr std::initializer_list<DType> kWideFloats = {DType::bf16, DType::f16, DType::f32};

bool is_batch_invariant(const QuantizeOptions& options) {
  return options.batch_invariant || is_always_batch_invariant();
}

/// Checks what quantize() and rms_norm() share. `scales` is empty for the latter.
void check_arguments(const Argument& values, const Argument& scales, const ConstView& x,
                     const Argument& weight, const QuantizeOptions& options) {
  const std::string_view operation = values.operation;
  const ResidualAdd add = options.add.value_or(ResidualAdd{});
  const Argument input{operation, "x", x};
  const Argument residual{operation, "residual", add.residual};
  const Argument sum{operation, "sum", add.sum};
  for (const Argument& argument : {values, scales, input, weight, residual, sum})
    argument.require_addressable();
  if (options.prefetch)
    Argument{operation, "prefetch", *options.prefetch}.require_addressable(Takes::batch_or_packed);
  for (const Argument& argument : {input, weight, residual}) argument.require_type(kWideFloats);
  sum.require_type({add.residual.type});

  values.require_shape(x.rows, x.cols);
  if (options.norm_weight) weight.require_shape(1, x.cols);
  if (options.add) {
    residual.require_shape(x.rows, x.cols);
    sum.require_shape(x.rows, x.cols);
  }
  for (const Argument& output : {values, scales}) {
    output.require_distinct_elements();
    for (const Argument& other : {input, weight, residual, sum}) output.require_apart_from(other);
  }
  values.require_apart_from(scales);
  sum.require_distinct_elements();
  sum.require_apart_from(weight);
  for (const Argument& term : {input, residual}) {
    if (!is_same(sum.view, term.view)) sum.require_apart_from(term);
  }

  if (!std::isfinite(options.epsilon) || options.epsilon < 0) {
    fail(ErrorKind::argument, "{}: epsilon must be finite and not negative, but it is {}", operation,
         options.epsilon);
  }
}

void launch(const View& q, const View& scale, const ConstView& x, const Context& context,
            const QuantizeOptions& options) {
  const ConstView weight = options.norm_weight.value_or(ConstView{});
  const ResidualAdd add = options.add.value_or(ResidualAdd{});
  // One row is its own tensor, and then one pass finds the scale.
  const bool is_one_token =
      options.granularity == Granularity::tensor && !options.static_scale && x.rows == 1;
  const bool is_aligned = x.cols % 8 == 0 && has_rows_aligned_to(x, 16) && has_rows_aligned_to(weight, 16) &&
                          has_rows_aligned_to(add.residual, 16) && has_rows_aligned_to(add.sum, 16) &&
                          has_rows_aligned_to(q, size_of(q.type) == 1 ? 8 : 16);
  const Quantization form{.in = x.type,
                          .out = q.type,
                          .granularity = is_one_token ? Granularity::token : options.granularity,
                          .is_static = options.static_scale,
                          .normalizes = options.norm_weight.has_value(),
                          .norm_weight = weight.type,
                          .adds_residual = options.add.has_value(),
                          .residual = add.residual.type,
                          .is_aligned = is_aligned};
  detail::backend_of(context).quantize({q, scale, x, options, form, is_batch_invariant(options)});
}

/// Even with no rows a GPU launches the kernel, because its wait is what makes constant_b safe for the next
/// call.
bool launches_when_empty(const Context& context) { return context.device().platform == Platform::cuda; }

}  // namespace

void quantize(const View& q, const View& scale, const ConstView& x, const Context& context,
              const QuantizeOptions& options) {
  const Argument values{"quantize", "q", q};
  const Argument scales{"quantize", "scale", scale};
  values.require_type({DType::e4m3, DType::e5m2, DType::e4m3fnuz, DType::e5m2fnuz, DType::i8});
  scales.require_type({DType::f32});
  if (options.static_scale && options.granularity != Granularity::tensor) {
    fail(ErrorKind::argument,
         "quantize: a static scale is for the whole tensor, but the granularity is finer");
  }
  // MATMUX_BATCH_INVARIANT alone allows it, since weights are quantised this way too.
  if (options.batch_invariant && options.granularity == Granularity::tensor && !options.static_scale) {
    fail(ErrorKind::argument,
         "quantize: a scale that is found for the whole tensor depends on every row, so it cannot be "
         "batch-invariant");
  }
  check_arguments(values, scales, x, {"quantize", "norm_weight", options.norm_weight.value_or(ConstView{})},
                  options);
  scales.require_shape(options.granularity == Granularity::tensor ? 1 : x.rows,
                       options.granularity == Granularity::group ? ceil_div(x.cols, kScaleBlock) : 1);
  if (!scale.empty() || launches_when_empty(context)) launch(q, scale, x, context, options);
}

void rms_norm(const View& y, const ConstView& x, const ConstView& weight, const Context& context,
              const NormOptions& options) {
  const QuantizeOptions steps{.norm_weight = weight,
                              .epsilon = options.epsilon,
                              .pdl = options.pdl,
                              .stream = options.stream,
                              .prefetch = options.prefetch,
                              .add = options.add,
                              .batch_invariant = options.batch_invariant};
  const Argument values{"rms_norm", "y", y};
  values.require_type(kWideFloats);
  check_arguments(values, {}, x, {"rms_norm", "weight", weight}, steps);
  if (!y.empty() || launches_when_empty(context)) launch(y, {}, x, context, steps);
}

}  // namespace matmux
