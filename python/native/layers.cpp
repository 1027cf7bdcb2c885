// linear, and what comes before a product: quantize and rms_norm.
#include "matmux/matmux.hpp"
#include "python/native/arguments.hpp"
#include "python/native/bindings.hpp"
#include "python/native/ranks.hpp"
#include "python/native/weights.hpp"

namespace matmux::python {
namespace {

using namespace nb::literals;

Granularity granularity_from(const CallFrame& call, std::string_view word) {
  return pick<Granularity>(
      call, "granularity", word,
      {{"tensor", Granularity::tensor}, {"token", Granularity::token}, {"group", Granularity::group}});
}

Array& new_scales(CallFrame& call, Granularity granularity, std::int64_t k) {
  if (granularity == Granularity::tensor) return call.new_output("scale", {}, DType::f32);
  if (granularity == Granularity::token) return call.new_output("scale", per_token(call, 1), DType::f32);
  return call.new_output("scale", per_token(call, ceil_div(k, kScaleBlock)), DType::f32, Order::tokens_first);
}

/// Sets `add`, if there is a residual, and then returns the array for x + residual.
nb::handle read_residual(CallFrame& call, std::string_view name, nb::handle residual,
                         std::optional<ResidualAdd>& add) {
  if (residual.is_none()) return {};
  const View stream = require_per_token(call, call.input(name, residual), call.first().shape().back());
  Array& sum = call.new_output("sum", call.first().shape(), stream.type);
  add = {stream, sum.matrix()};
  return sum.object();
}

/// Reads the keywords that quantize and rms_norm share. Returns the array for x + residual, or null.
template <class StepOptions>
nb::handle read_steps(CallFrame& call, StepOptions& options, float epsilon, Text pdl, nb::handle prefetch,
                      nb::handle residual) {
  options.epsilon = epsilon;
  options.pdl = pdl_from(call, pdl);
  if (!prefetch.is_none()) options.prefetch = Weight(call, "prefetch", prefetch).view();
  return read_residual(call, "residual", residual, options.add);
}

nb::tuple quantize_tokens(nb::handle x_object, std::string_view granularity, nb::handle dtype,
                          nb::handle given_scale, nb::handle norm_weight, float epsilon, Text pdl,
                          nb::handle prefetch, nb::handle residual, bool batch_invariant) {
  refuse_tracers("quantize", x_object);
  CallFrame call("quantize", "x", x_object);
  const View x = tokens_of(call);
  QuantizeOptions options{.granularity = granularity_from(call, granularity),
                          .static_scale = !given_scale.is_none(),
                          .batch_invariant = batch_invariant};
  Array& values = call.new_output("q", call.first().shape(),
                                  dtype.is_none() ? DType::e4m3 : dtype_from("quantize", "dtype", dtype));
  Array& scales =
      options.static_scale ? call.input("scale", given_scale) : new_scales(call, options.granularity, x.cols);
  if (!norm_weight.is_none()) options.norm_weight = matrix_of(call, call.input("norm_weight", norm_weight));
  const nb::handle sum = read_steps(call, options, epsilon, pdl, prefetch, residual);
  const View q = values.matrix(), scale = scales.matrix();
  call.run([&](const Context& context, Stream stream, Allocator*) {
    options.stream = stream;
    quantize(q, scale, x, context, options);
  });
  if (sum) return nb::make_tuple(values.object(), scales.object(), sum);
  return nb::make_tuple(values.object(), scales.object());
}

nb::object normalize_tokens(nb::handle x_object, nb::handle weight_object, float epsilon, Text pdl,
                            nb::handle prefetch, nb::handle residual, bool batch_invariant) {
  refuse_tracers("rms_norm", x_object);
  CallFrame call("rms_norm", "x", x_object);
  const View x = tokens_of(call);
  const View weight = matrix_of(call, call.input("weight", weight_object));
  NormOptions options{.batch_invariant = batch_invariant};
  const nb::handle sum = read_steps(call, options, epsilon, pdl, prefetch, residual);
  Array& result = call.new_output("y", call.first().shape(), x.type);
  const View y = result.matrix();
  call.run([&](const Context& context, Stream stream, Allocator*) {
    options.stream = stream;
    rms_norm(y, x, weight, context, options);
  });
  return sum ? nb::make_tuple(result.object(), sum) : result.object();
}

/// The library has no type for E8M0, whose every value FP32 holds.
bool is_e8m0(nb::handle scale) {
  return nb::getattr(scale, "itemsize", nb::none()).equal(nb::int_(1)) &&
         text_of(scale.attr("dtype")).ends_with("float8_e8m0fnu");
}

nb::object in_float32(nb::handle scale) {
  return nb::hasattr(scale, "astype") ? scale.attr("astype")("float32") : scale.attr("float")();
}

/// A vector has a scale for each channel, and ModelOpt stores blocks as (N/128, 1, K/128, 1).
View weight_scale_from(CallFrame& call, nb::handle object) {
  Array& array = call.input("weight_scale", object);
  const Shape shape = array.shape();
  if (shape.size() == 4 && shape[1] == 1 && shape[3] == 1)
    return call.input("weight_scale", object.attr("squeeze")(nb::make_tuple(1, 3))).matrix();
  return shape.size() == 1 ? array.matrix().transposed() : matrix_of(call, array);
}

nb::object apply_linear(nb::handle x_object, nb::handle weight_object, nb::handle bias,
                        nb::handle weight_scale, nb::handle input_scale, std::optional<bool> quantize_input,
                        Text granularity, nb::handle norm_weight, float epsilon, nb::handle norm_residual,
                        nb::handle residual, Text activation, std::optional<float> limit, bool interleaved,
                        bool batch_invariant, nb::handle out, Text pdl, bool constant_weight, Ranks* ranks) {
  refuse_tracers("linear", x_object);
  CallFrame call("linear", "x", x_object);
  const View x = tokens_of(call);
  const Weight stored(call, "weight", weight_object);
  const View& weight = stored.view();
  if (stored.is_stacked() || x.cols != weight.cols) {
    fail(ErrorKind::argument, "linear: x must be (..., K) and weight (N,K), but they are {} and {}",
         text_of(call.first().shape()), text_of(stored.shape()));
  }
  const Options epilogue = epilogue_from(call, weight.rows, bias, residual, activation);
  LinearOptions options{.quantize_input = quantize_input,
                        .bias = epilogue.bias,
                        .residual = epilogue.residual,
                        .activation = epilogue.activation,
                        .limit = limit,
                        .interleaved = interleaved,
                        .batch_invariant = batch_invariant,
                        .pdl = pdl_from(call, pdl)};
  const bool copies_scale = !weight_scale.is_none() && is_e8m0(weight_scale);
  if (!weight_scale.is_none())
    options.weight_scale = weight_scale_from(call, copies_scale ? in_float32(weight_scale) : weight_scale);
  if (!input_scale.is_none()) options.input_scale = matrix_of(call, call.input("input_scale", input_scale));
  if (granularity) options.granularity = granularity_from(call, *granularity);
  nb::handle sum;
  if (!norm_weight.is_none()) {
    InputNorm& norm =
        options.norm.emplace(InputNorm{matrix_of(call, call.input("norm_weight", norm_weight)), epsilon});
    sum = read_residual(call, "norm_residual", norm_residual, norm.add);
  } else if (!norm_residual.is_none()) {
    fail(ErrorKind::argument, "linear: norm_residual is added before a norm, but norm_weight is None");
  }
  options.constant_weight = constant_weight && !copies_scale;
  // The previous kernel may still be using memory that was allocated here, or filling a copy that was made
  // here.
  if (options.pdl == Pdl::no_wait && (out.is_none() || call.has_copies() || copies_scale))
    options.pdl = Pdl::on;

  const std::int64_t cols = result_cols(weight.rows, epilogue);
  Array& result =
      out.is_none() ? call.new_output("out", per_token(call, cols), x.type) : call.output("out", out);
  const View y = require_per_token(call, result, cols);
  call.run([&](const Context& context, Stream stream, Allocator* allocator) {
    options.stream = stream;
    options.allocator = allocator;
    if (ranks == nullptr) return linear(y, x, weight, context, options);
    ranks->use(call, [&](Communicator& communicator) {
      options.communicator = &communicator;
      linear(y, x, weight, context, options);
    });
  });
  return sum ? nb::make_tuple(result.object(), sum) : result.object();
}

}  // namespace

void bind_layers(nb::module_& module) {
  module.def("quantize", &quantize_tokens, "x"_a.none(), "granularity"_a = "token", nb::kw_only(),
             "dtype"_a = nb::none(), "scale"_a = nb::none(), "norm_weight"_a = nb::none(),
             "epsilon"_a = QuantizeOptions{}.epsilon, "pdl"_a = nb::none(), "prefetch"_a = nb::none(),
             "residual"_a = nb::none(), "batch_invariant"_a = false,
             "Returns (q, scale), with x close to q * scale, and one scale for each 'tensor', 'token' or "
             "'group' of 128.\n\n"
             "q is float8_e4m3fn unless dtype says otherwise. With norm_weight, RMSNorm comes first. With "
             "residual,\nx + residual stands for x, and is returned as a third result.");
  module.def("rms_norm", &normalize_tokens, "x"_a.none(), "weight"_a.none(), nb::kw_only(),
             "epsilon"_a = NormOptions{}.epsilon, "pdl"_a = nb::none(), "prefetch"_a = nb::none(),
             "residual"_a = nb::none(), "batch_invariant"_a = false,
             "x / sqrt(mean(x^2) + epsilon) * weight, rounded once to x's type.\n\n"
             "With residual, x + residual stands for x, and is returned as a second result.");
  module.def(
      "linear", &apply_linear, "x"_a.none(), "weight"_a.none(), "bias"_a = nb::none(), nb::kw_only(),
      "weight_scale"_a = nb::none(), "input_scale"_a = nb::none(), "quantize_input"_a = nb::none(),
      "granularity"_a = nb::none(), "norm_weight"_a = nb::none(), "epsilon"_a = InputNorm{}.epsilon,
      "norm_residual"_a = nb::none(), "residual"_a = nb::none(), "activation"_a = nb::none(),
      "limit"_a = nb::none(), "interleaved"_a = false, "batch_invariant"_a = false, "out"_a = nb::none(),
      "pdl"_a = nb::none(), "constant_weight"_a = false, "communicator"_a = nb::none(),
      "activation(x @ weight.T + bias) + residual, for a wide, FP8, INT8 or packed weight of (N, K).\n\n"
      "Scales are as checkpoints hold them. For an FP8 or INT8 weight, x is quantised first, unless\n"
      "quantize_input is False. With norm_weight, RMSNorm comes before that. With norm_residual too,\n"
      "x + norm_residual stands for x, and is returned as a second result.");
}

}  // namespace matmux::python
