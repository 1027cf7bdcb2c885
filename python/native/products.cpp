// matmul, and the calls that matmux.torch builds on.
#include "matmux/matmux.hpp"
#include "python/native/arguments.hpp"
#include "python/native/bindings.hpp"
#include "python/native/pytorch.hpp"
#include "python/native/ranks.hpp"
#include "python/native/weights.hpp"
#include "support/fail.hpp"

namespace matmux::python {
namespace {

using namespace nb::literals;

void require_inner_match(CallFrame& call, const ConstView& a, const Weight& stored, const ConstView& b) {
  if (a.cols == b.rows) return;
  fail(ErrorKind::argument, "{0}: {1} and {2} must share K, but {1} is {3} and {2} is {4}{5}",
       call.operation(), call.first().name(), stored.name(), text_of(call.first().shape()),
       text_of(stored.shape()),
       a.cols == b.cols && stored.name() == "b" ? "; a weight stored (N,K) is passed as b.T" : "");
}

void add_buffers(CallFrame& call, Options& options, const nb::dict& buffers) {
  if (buffers.size() > kMostBuffers)
    fail(ErrorKind::argument, "matmul: hooks take at most {} buffers, but there are {}", kMostBuffers,
         buffers.size());
  for (const auto [key, value] : buffers) {
    if (!nb::isinstance<nb::str>(key))
      fail(ErrorKind::type, "matmul: the keys of buffers must be names, but one is {}",
           nb::repr(key).c_str());
    const auto name = nb::cast<std::string_view>(key);
    Array& array = options.sink.empty() ? call.input(name, value) : call.output(name, value);
    options.buffers.push_back({std::string(name), matrix_of(call, array)});
  }
}

/// How a is read, and with it the arrays that have the result's shape: as rows, or as a batch of matrices.
class Rows {
 public:
  Rows(CallFrame& call, const Weight& b, bool is_batch) : call_(call), is_batch_(is_batch) {
    if (is_batch) require_dimensions(call, call.first(), 2, 3);
    a_ = is_batch ? call.first().stack() : tokens_of(call);
    batch_ = is_batch && a_.batch == 1 ? b.view().batch : a_.batch;
  }

  [[nodiscard]] const View& a() const { return a_; }
  [[nodiscard]] bool is_a_stacked() const { return is_batch_ && call_.first().shape().size() == 3; }

  [[nodiscard]] std::vector<std::int64_t> shape_with(std::int64_t cols) const {
    return is_batch_ ? std::vector{batch_, a_.rows, cols} : per_token(call_, cols);
  }

  [[nodiscard]] View view_of(Array& array) const { return is_batch_ ? array.stack() : array.matrix(); }

 private:
  CallFrame& call_;
  bool is_batch_;
  View a_;
  std::int64_t batch_;
};

Indices sizes_from(CallFrame& call, std::string_view name, nb::handle object) {
  Array& array = call.indices(name, object);
  require_dimensions(call, array, 1, 1);
  return array.indices();
}

Scale scale_a_from(CallFrame& call, nb::handle object, const Rows& rows) {
  return scale_from(call, "scale_a", object, [&](Array& array) {
    const Shape shape = array.shape();
    if (rows.is_a_stacked())
      return shape.size() == 2 ? per_matrix(call, array).transposed() : per_matrix(call, array);
    if (shape.size() > 2) return require_per_token(call, array, shape.back());
    // A vector has a scale for each token, unless the tokens are one vector themselves.
    return shape.size() == 1 && call.first().shape().size() > 1 ? array.matrix().transposed()
                                                                : array.matrix();
  });
}

/// Checkpoints store scales per channel as (N,1). Passed so, without a transpose, they have the very shape of
/// block scales whenever N = ceil(K/128) <= 128. `per` is the caller's word on which are meant.
Scale scale_b_from(CallFrame& call, nb::handle object, Text per, const Weight& weight, const Scale& scale_a) {
  const View& b = weight.view();
  return scale_from(call, "scale_b", object, [&](Array& array) {
    const View scale = weight.is_stacked() ? per_matrix(call, array) : matrix_of(call, array);
    const bool fits_blocks =
        scale.rows == ceil_div(b.rows, kScaleBlock) && scale.cols == ceil_div(b.cols, kScaleBlock);
    const bool is_channel_column = scale.rows == b.cols && scale.cols == 1;
    if (per) {
      const bool by_block = pick<bool>(call, "scale_b_per", *per, {{"channel", false}, {"block", true}});
      const bool fits_channels = is_channel_column || (scale.rows == 1 && scale.cols == b.cols);
      if (!(by_block ? fits_blocks : fits_channels)) {
        fail(ErrorKind::argument, "{}: scale_b is {}, which is not a scale per {} of a b of ({},{})",
             call.operation(), text_of(array.shape()), *per, b.rows, b.cols);
      }
      return !by_block && is_channel_column ? scale.transposed() : scale;
    }
    if (!fits_blocks || !is_channel_column || scale.rows <= 1) return scale;
    // A checkpoint's block scales, transposed with their weight and paired with group scales, leave no doubt.
    if (scale_a.tensor && scale_a.tensor->cols == scale.rows && !array.has_unit_last_stride()) return scale;
    fail(ErrorKind::argument,
         "{0}: scale_b of ({1},1) is ambiguous for N = {1} and K = {2}: it could hold a scale per channel, "
         "not "
         "transposed, or per 128x128 block; say which with scale_b_per='channel' or scale_b_per='block'",
         call.operation(), b.cols, b.rows);
  });
}

DType usual_type(DType input, const Options& o, bool has_scale) {
  return default_output(input, has_scale || o.bias || o.residual || o.activation != Activation::none ||
                                   !o.epilogue.empty() || !o.sink.empty());
}

/// Without ranks, it is an ordinary product.
void multiply_among(Ranks* ranks, CallFrame& call, const View& c, const ConstView& a, const ConstView& b,
                    const Context& context, const Options& options) {
  if (ranks == nullptr) return matmul(c, a, b, context, options);
  ranks->use(call, [&](Communicator& communicator) { matmul_all_reduce(c, a, b, communicator, options); });
}

template <bool MayBeTraced>
nb::object multiply(nb::handle a_object, nb::handle b_object, nb::handle out, nb::handle out_dtype,
                    nb::handle scale_a, nb::handle scale_b, Text scale_b_per, nb::handle bias,
                    nb::handle residual, Text activation, nb::handle out_scale, std::optional<int> split_k,
                    Text pdl, bool constant_b, bool fast_accum, bool tf32, Text epilogue, Text sink,
                    const std::optional<nb::dict>& buffers, Text config, nb::handle offsets,
                    nb::handle counts, std::optional<float> limit, bool interleaved, bool batch_invariant,
                    Ranks* ranks) {
  if (MayBeTraced) refuse_tracers("matmul", a_object);
  CallFrame call(ranks != nullptr ? "matmul_all_reduce" : "matmul", "a", a_object);
  const Weight weight(call, "b", b_object);
  const Rows rows(call, weight, offsets.is_none() && (weight.is_stacked() || !counts.is_none()));
  const View &a = rows.a(), &b = weight.view();
  require_inner_match(call, a, weight, b);

  Options options = epilogue_from(call, b.cols, nb::none(), nb::none(), activation);
  const std::vector<std::int64_t> shape = rows.shape_with(result_cols(b.cols, options));
  if (!bias.is_none()) {
    Array& array = call.input("bias", bias);
    options.bias = weight.is_stacked() ? row_per_matrix(call, array) : matrix_of(call, array);
  }
  if (!residual.is_none()) {
    Array& array = call.input("residual", residual);
    require_shape(call, array, shape);
    options.residual = rows.view_of(array);
  }
  if (!offsets.is_none()) options.offsets = sizes_from(call, "offsets", offsets);
  if (!counts.is_none()) options.counts = sizes_from(call, "counts", counts);
  options.limit = limit;
  options.interleaved = interleaved;
  options.batch_invariant = batch_invariant;
  options.scale_a = scale_a_from(call, scale_a, rows);
  options.scale_b = scale_b_from(call, scale_b, scale_b_per, weight, options.scale_a);
  options.out_scale = scale_from(call, "out_scale", out_scale);
  options.split_k = split_k;
  options.pdl = pdl_from(call, pdl);
  options.constant_b = constant_b && !call.has_copies();  // scale_b may be a copy that was just made
  options.fast_accum = fast_accum;
  options.tf32 = tf32;
  if (epilogue) options.epilogue = *epilogue;
  if (sink) options.sink = *sink;
  if (buffers) add_buffers(call, options, *buffers);
  if (config) options.config = parse_config(*config);
  // The previous kernel may still be using memory that was allocated here, or filling a copy that was made
  // here.
  if (options.pdl == Pdl::no_wait && (out.is_none() || call.has_copies())) options.pdl = Pdl::on;

  const bool has_scale = !(scale_a.is_none() && scale_b.is_none() && out_scale.is_none());
  const DType type = usual_type(a.type, options, has_scale);
  View c{nullptr, type, a.rows, shape.back()};
  nb::object result = nb::none();
  if (options.sink.empty()) {
    Array& array = result_from(call, out, out_dtype, shape, type);
    c = rows.view_of(array);
    result = array.object();
  } else if (!out.is_none()) {
    fail(ErrorKind::argument, "matmul: a sink stores the results itself, but out was given too");
  } else if (!out_dtype.is_none()) {
    c.type = dtype_from("matmul", "out_dtype", out_dtype);
  }
  call.run([&](const Context& context, Stream stream, Allocator* allocator) {
    options.stream = stream;
    options.allocator = allocator;
    multiply_among(ranks, call, c, a, b, context, options);
  });
  return result;
}

bool runs_directly(nb::handle first) { return PyTorch::imported()->may_skip_dispatcher(first); }

/// The usual cases of matmux.torch.scaled_mm, with no Python in their way: scales per tensor, or per token
/// and channel. For any other case it returns None.
nb::object try_scaled_mm(nb::handle a, nb::handle b, nb::handle scale_a, nb::handle scale_b, nb::handle bias,
                         nb::handle out_scale, nb::handle out_dtype, bool fast_accum, nb::handle out) {
  const PyTorch& torch = *PyTorch::imported();
  if (!torch.may_skip_dispatcher(a) || !scale_a.type().is(a.type()) || !scale_b.type().is(a.type()))
    return nb::none();
  const nb::dlpack::dltensor of_a = torch.describe(scale_a);
  if (of_a.ndim == 2) {
    const nb::dlpack::dltensor input = torch.describe(a);
    const bool is_per_token = input.ndim == 2 && of_a.shape[0] == input.shape[0];
    if (of_a.shape[1] != 1 || (of_a.shape[0] != 1 && !is_per_token)) return nb::none();
  }
  const nb::dlpack::dltensor of_b = torch.describe(scale_b);
  if (of_b.ndim == 2 && of_b.shape[0] != 1) return nb::none();
  return multiply<false>(a, b, out, out_dtype, scale_a, scale_b, {}, bias, nb::none(), {}, out_scale, {}, {},
                         false, fast_accum, false, {}, {}, {}, {}, nb::none(), nb::none(), {}, false, false,
                         nullptr);
}

}  // namespace

void bind_products(nb::module_& module) {
  module.def("matmul", &multiply<true>, "a"_a.none(), "b"_a.none(), nb::kw_only(), "out"_a = nb::none(),
             "out_dtype"_a = nb::none(), "scale_a"_a = nb::none(), "scale_b"_a = nb::none(),
             "scale_b_per"_a = nb::none(), "bias"_a = nb::none(), "residual"_a = nb::none(),
             "activation"_a = nb::none(), "out_scale"_a = nb::none(), "split_k"_a = nb::none(),
             "pdl"_a = nb::none(), "constant_b"_a = false, "fast_accum"_a = false, "tf32"_a = false,
             "epilogue"_a = nb::none(), "sink"_a = nb::none(), "buffers"_a = nb::none(),
             "config"_a = nb::none(), "offsets"_a = nb::none(), "counts"_a = nb::none(),
             "limit"_a = nb::none(), "interleaved"_a = false, "batch_invariant"_a = false,
             "communicator"_a = nb::none(),
             "(activation(scale_a * scale_b * (a @ b) + bias) + residual) * out_scale, rounded once.\n\n"
             "a is (..., K) and b is (K, N), with any strides; a weight stored (N, K) is passed as weight.T, "
             "and so is a packed one.\n"
             "With a b of (E, K, N), a is (E, M, K), of which counts may say how many rows exist; or offsets "
             "say where "
             "the rows for each matrix of b end.\n"
             "On a GPU the call is enqueued on PyTorch's current stream.");
  module.def("runs_directly", &runs_directly, "first"_a.none());
  module.def("try_scaled_mm", &try_scaled_mm, "a"_a.none(), "b"_a.none(), "scale_a"_a.none(),
             "scale_b"_a.none(), "bias"_a.none(), "out_scale"_a.none(), "out_dtype"_a.none(), "fast_accum"_a,
             "out"_a.none());
  module.def(
      "default_out_dtype",
      [](nb::handle dtype, bool has_epilogue) {
        return kKnownTypes[index_of(default_output(dtype_from("matmul", "a.dtype", dtype), has_epilogue))]
            .name;
      },
      "dtype"_a, "has_epilogue"_a);
}

}  // namespace matmux::python
