// matmul and quantize.
#include "matmux/matmux.hpp"
#include "python/native/arguments.hpp"
#include "python/native/bindings.hpp"
#include "python/native/ranks.hpp"
#include "support/fail.hpp"

namespace matmux::python {
namespace {

using namespace nb::literals;

void require_inner_match(Site& site, const ConstView& a, const Array& stored, const ConstView& b) {
  if (a.cols == b.rows) return;
  fail(ErrorKind::argument, "{0}: {1} and {2} must share K, but {1} is {3} and {2} is {4}{5}",
       site.operation(), site.first().name(), stored.name(), text_of(site.first().shape()),
       text_of(stored.shape()),
       a.cols == b.cols && stored.name() == "b" ? "; a weight stored (N,K) is passed as b.T" : "");
}

void add_buffers(Site& site, Options& options, const nb::dict& buffers) {
  if (buffers.size() > kMostBuffers)
    fail(ErrorKind::argument, "matmul: hooks take at most {} buffers, but there are {}", kMostBuffers,
         buffers.size());
  for (const auto [key, value] : buffers) {
    if (!nb::isinstance<nb::str>(key))
      fail(ErrorKind::type, "matmul: the keys of buffers must be names, but one is {}",
           nb::repr(key).c_str());
    const auto name = nb::cast<std::string_view>(key);
    Array& array = options.sink.empty() ? site.input(name, value) : site.output(name, value);
    options.buffers.push_back({std::string(name), matrix_of(site, array)});
  }
}

DType result_type(DType input, const Options& o, nb::handle out_dtype, bool has_scale) {
  if (!out_dtype.is_none()) return dtype_from("matmul", "out_dtype", out_dtype);
  return default_output(input, has_scale || o.bias || o.residual || o.activation != Activation::none ||
                                   !o.epilogue.empty() || !o.sink.empty());
}

/// Without ranks, it is an ordinary product.
void multiply_among(Ranks* ranks, Site& site, const View& c, const ConstView& a, const ConstView& b,
                    const Context& context, const Options& options) {
  if (ranks == nullptr) return matmul(c, a, b, context, options);
  ranks->use(site, [&](Communicator& communicator) { matmul_all_reduce(c, a, b, communicator, options); });
}

nb::object multiply(nb::handle a_object, nb::handle b_object, nb::handle out, nb::handle out_dtype,
                    nb::handle scale_a, nb::handle scale_b, nb::handle bias, nb::handle residual,
                    Text activation, nb::handle out_scale, std::optional<int> split_k, Text pdl,
                    bool constant_b, bool fast_accum, bool tf32, Text epilogue, Text sink,
                    const std::optional<nb::dict>& buffers, Text config, Ranks* ranks) {
  Site site(ranks != nullptr ? "matmul_all_reduce" : "matmul", "a", a_object);
  const View a = tokens_of(site);
  Array& b_array = site.input("b", b_object);
  const View b = matrix_of(site, b_array, 2);
  require_inner_match(site, a, b_array, b);

  Options options = steps_from(site, b.cols, bias, residual, activation);
  options.scale_a = scale_from(site, "scale_a", scale_a, true);
  options.scale_b = scale_from(site, "scale_b", scale_b);
  options.out_scale = scale_from(site, "out_scale", out_scale);
  options.split_k = split_k;
  options.pdl = pdl_from(site, pdl);
  options.constant_b = constant_b;
  options.fast_accum = fast_accum;
  options.tf32 = tf32;
  if (epilogue) options.epilogue = *epilogue;
  if (sink) options.sink = *sink;
  if (buffers) add_buffers(site, options, *buffers);
  if (config) options.config = parse_config(*config);
  // The previous kernel may still be using memory that was allocated here, or filling a copy that was made
  // here.
  if (options.pdl == Pdl::no_wait && (out.is_none() || site.has_copies())) options.pdl = Pdl::on;

  const bool has_scale = !(scale_a.is_none() && scale_b.is_none() && out_scale.is_none());
  View c{nullptr, result_type(a.type, options, out_dtype, has_scale), a.rows, result_cols(b.cols, options)};
  nb::object result = nb::none();
  if (!out.is_none()) {
    Array& given = site.output("out", out);
    if (!options.sink.empty())
      fail(ErrorKind::argument, "matmul: a sink stores the results itself, but out was given too");
    if (!out_dtype.is_none() && given.type() != c.type)
      fail(ErrorKind::type, "matmul: out is {}, but out_dtype is {}", name_of(given.type()), name_of(c.type));
    c = require_per_token(site, given, c.cols);
    result = given.object();
  } else if (options.sink.empty()) {
    Array& made = site.new_output("out", per_token(site, c.cols), c.type);
    c = made.matrix();
    result = made.object();
  }
  site.run([&](const Context& context, Stream stream, Allocator* allocator) {
    options.stream = stream;
    options.allocator = allocator;
    multiply_among(ranks, site, c, a, b, context, options);
  });
  return result;
}

/// Tokens on their way to being quantised, with the arrays that will hold them.
struct Quantized {
  Quantized(Site& site, std::int64_t k, DType type, std::string_view granularity, nb::handle given_scale)
      : options{.granularity = pick<Granularity>(site, "granularity", granularity,
                                                 {{"tensor", Granularity::tensor},
                                                  {"token", Granularity::token},
                                                  {"group", Granularity::group}}),
                .static_scale = !given_scale.is_none()},
        values(site.new_output("q", site.first().shape(), type)),
        scales(options.static_scale
                   ? site.input("scale", given_scale)
                   : site.new_output(
                         "scale", scale_shape(site, k), DType::f32,
                         options.granularity == Granularity::group ? Order::tokens_first : Order::packed)),
        q(values.matrix()),
        scale(scales.matrix()) {}

  [[nodiscard]] std::vector<std::int64_t> scale_shape(Site& site, std::int64_t k) const {
    if (options.granularity == Granularity::tensor) return {};
    return per_token(site, options.granularity == Granularity::group ? ceil_div(k, kScaleBlock) : 1);
  }

  void enqueue(const ConstView& x, const Context& context, Stream stream) {
    options.stream = stream;
    quantize(q, scale, x, context, options);
  }

  QuantizeOptions options;
  Array& values;
  Array& scales;
  View q, scale;
};

nb::tuple quantize_tokens(nb::handle x_object, std::string_view granularity, nb::handle dtype,
                          nb::handle scale, nb::handle norm_weight, float epsilon, Text pdl,
                          nb::handle prefetch) {
  Site site("quantize", "x", x_object);
  const View x = tokens_of(site);
  Quantized result(site, x.cols, dtype.is_none() ? DType::e4m3 : dtype_from("quantize", "dtype", dtype),
                   granularity, scale);
  if (!norm_weight.is_none())
    result.options.norm_weight = matrix_of(site, site.input("norm_weight", norm_weight));
  if (!prefetch.is_none()) result.options.prefetch = matrix_of(site, site.input("prefetch", prefetch), 2);
  result.options.epsilon = epsilon;
  result.options.pdl = pdl_from(site, pdl);
  site.run([&](const Context& context, Stream stream, Allocator*) { result.enqueue(x, context, stream); });
  return nb::make_tuple(result.values.object(), result.scales.object());
}

nb::object quantized_linear(nb::handle x_object, nb::handle weight, nb::handle weight_scale,
                            std::string_view granularity, nb::handle input_scale, nb::handle bias,
                            nb::handle residual, Text activation, Ranks* ranks) {
  Site site("Linear", "input", x_object);
  const View x = tokens_of(site);
  Array& stored = site.input("weight", weight);
  const View b = matrix_of(site, stored, 2).transposed();
  require_inner_match(site, x, stored, b);
  Options options = steps_from(site, b.cols, bias, residual, activation);
  options.scale_b = matrix_of(site, site.input("weight_scale", weight_scale)).transposed();
  const DType finer = is_fnuz(b.type) ? DType::e4m3fnuz : DType::e4m3;
  Quantized a(site, x.cols, is_fp8(b.type) ? finer : b.type, granularity, input_scale);
  a.options.prefetch = b;
  options.scale_a = a.scale;
  // The product cannot start until the quantiser has seen all earlier work complete, whatever wrote the
  // weight.
  options.constant_b = true;
  Array& result = site.new_output("out", per_token(site, result_cols(b.cols, options)), x.type);
  const View c = result.matrix();
  site.run([&](const Context& context, Stream stream, Allocator* allocator) {
    options.stream = stream;
    options.allocator = allocator;
    a.enqueue(x, context, stream);
    multiply_among(ranks, site, c, a.q, b, context, options);
  });
  return result.object();
}

}  // namespace

void bind_products(nb::module_& module) {
  module.def(
      "matmul", &multiply, "a"_a.none(), "b"_a.none(), nb::kw_only(), "out"_a = nb::none(),
      "out_dtype"_a = nb::none(), "scale_a"_a = nb::none(), "scale_b"_a = nb::none(), "bias"_a = nb::none(),
      "residual"_a = nb::none(), "activation"_a = nb::none(), "out_scale"_a = nb::none(),
      "split_k"_a = nb::none(), "pdl"_a = nb::none(), "constant_b"_a = false, "fast_accum"_a = false,
      "tf32"_a = false, "epilogue"_a = nb::none(), "sink"_a = nb::none(), "buffers"_a = nb::none(),
      "config"_a = nb::none(), "communicator"_a = nb::none(),
      "(activation(scale_a * scale_b * (a @ b) + bias) + residual) * out_scale, rounded once.\n\n"
      "a is (..., K) and b is (K, N), with any strides; a weight stored (N, K) is passed as weight.T.\n"
      "On a GPU the call is enqueued on PyTorch's current stream.");
  module.def("quantize", &quantize_tokens, "x"_a.none(), "granularity"_a = "token", nb::kw_only(),
             "dtype"_a = nb::none(), "scale"_a = nb::none(), "norm_weight"_a = nb::none(),
             "epsilon"_a = QuantizeOptions{}.epsilon, "pdl"_a = nb::none(), "prefetch"_a = nb::none(),
             "Returns (q, scale), with x close to q * scale, and one scale for each 'tensor', 'token' or "
             "'group' of 128.\n\n"
             "q is float8_e4m3fn unless dtype says otherwise. With norm_weight, RMSNorm comes first.");
  module.def("quantized_linear", &quantized_linear, "input"_a, "weight"_a, "weight_scale"_a, "granularity"_a,
             "input_scale"_a.none(), "bias"_a.none(), "residual"_a.none(), "activation"_a.none(),
             "communicator"_a = nb::none());
  module.def(
      "default_out_dtype",
      [](nb::handle dtype, bool has_steps) {
        return kKnownTypes[index_of(default_output(dtype_from("matmul", "a.dtype", dtype), has_steps))].name;
      },
      "dtype"_a, "has_steps"_a);
}

}  // namespace matmux::python
