// moe: the routed feed-forward layer.
#include "matmux/matmux.hpp"
#include "python/native/arguments.hpp"
#include "python/native/bindings.hpp"
#include "python/native/weights.hpp"

namespace matmux::python {
namespace {

using namespace nb::literals;

struct Names {
  std::string_view weight, scale, bias;
};

Experts experts_from(CallFrame& call, const Names& names, nb::handle weight_object, nb::handle scale,
                     nb::handle bias) {
  const Weight weight(call, names.weight, weight_object);
  if (!weight.is_stacked())
    fail(ErrorKind::argument, "moe: {} must be (E,N,K), but it is {}", names.weight, text_of(weight.shape()));
  Experts experts{weight.view()};
  experts.scale = scale_from(call, names.scale, scale, [&](Array& array) {
    const View each = per_matrix(call, array);
    return array.shape().size() == 2 ? each.transposed() : each;  // (E,N) has a scale for each row.
  });
  if (!bias.is_none()) experts.bias = row_per_matrix(call, call.input(names.bias, bias));
  return experts;
}

/// `ids` and `weights` have x's leading dimensions, and then one entry for each expert that a token goes to.
Array& choices_from(CallFrame& call, Array& array, std::int64_t top_k) {
  require_dimensions(call, array, 1, SIZE_MAX);
  require_shape(call, array, per_token(call, top_k < 0 ? array.shape().back() : top_k));
  return array;
}

nb::object route(nb::handle x_object, nb::handle gate_up_object, nb::handle down_object,
                 nb::handle ids_object, nb::handle weights_object, Text activation,
                 std::optional<float> limit, bool interleaved, nb::handle gate_up_scale,
                 nb::handle down_scale, nb::handle gate_up_bias, nb::handle down_bias, nb::handle residual,
                 nb::handle out, nb::handle out_dtype, Text pdl, bool constant_b, bool batch_invariant,
                 std::optional<bool> sorts, Text gate_up_config, Text down_config) {
  refuse_tracers("moe", x_object);
  CallFrame call("moe", "x", x_object);
  const View x = tokens_of(call);
  const Experts gate_up = experts_from(call, {"gate_up", "gate_up_scale", "gate_up_bias"}, gate_up_object,
                                       gate_up_scale, gate_up_bias);
  const Experts down =
      experts_from(call, {"down", "down_scale", "down_bias"}, down_object, down_scale, down_bias);
  const Indices ids = choices_from(call, call.indices("ids", ids_object), -1).indices();
  const View weights = choices_from(call, call.input("weights", weights_object), ids.cols).matrix();

  const std::int64_t cols = down.weight.rows;
  MoeOptions options{.activation = activation ? parse_activation(*activation) : Activation::none,
                     .limit = limit,
                     .interleaved = interleaved,
                     .pdl = pdl_from(call, pdl),
                     .batch_invariant = batch_invariant,
                     .sorts = sorts};
  if (!residual.is_none()) options.residual = require_per_token(call, call.input("residual", residual), cols);
  if (gate_up_config) options.gate_up_config = parse_config(*gate_up_config);
  if (down_config) options.down_config = parse_config(*down_config);
  options.constant_b = constant_b && !call.has_copies();  // A scale may be a copy that was just made.
  // The previous kernel may still be using the memory that this call borrows.
  if (options.pdl == Pdl::no_wait) options.pdl = Pdl::on;

  Array& result = result_from(call, out, out_dtype, per_token(call, cols), x.type);
  const View y = result.matrix();
  call.run([&](const Context& context, Stream stream, Allocator* allocator) {
    options.stream = stream;
    options.allocator = allocator;
    moe(y, x, gate_up, down, ids, weights, context, options);
  });
  return result.object();
}

}  // namespace

void bind_experts(nb::module_& module) {
  module.def(
      "moe", &route, "x"_a.none(), "gate_up"_a.none(), "down"_a.none(), "ids"_a.none(), "weights"_a.none(),
      nb::kw_only(), "activation"_a.none() = "swiglu", "limit"_a = nb::none(), "interleaved"_a = false,
      "gate_up_scale"_a = nb::none(), "down_scale"_a = nb::none(), "gate_up_bias"_a = nb::none(),
      "down_bias"_a = nb::none(), "residual"_a = nb::none(), "out"_a = nb::none(), "out_dtype"_a = nb::none(),
      "pdl"_a = nb::none(), "constant_b"_a = false, "batch_invariant"_a = false, "sorts"_a = nb::none(),
      "gate_up_config"_a = nb::none(), "down_config"_a = nb::none(),
      "y[t] = the sum over j of weights[t,j] * down[e](activation(gate_up[e](x[t]))), with e = ids[t,j].\n\n"
      "x is (..., H), gate_up (E, 2I, H) and down (E, H, I): wide, FP8, INT8 or packed. ids and weights are\n"
      "(..., k). An id that names no expert contributes nothing. The call never waits for the device.");
}

}  // namespace matmux::python
