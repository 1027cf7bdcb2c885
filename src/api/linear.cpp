#include "matmux/linear.hpp"

#include "backend/backend.hpp"
#include "matmux/matmux.hpp"
#include "plan/validate.hpp"
#include "support/fail.hpp"

namespace matmux {
namespace {

constexpr std::initializer_list<DType> kWideFloats = {DType::bf16, DType::f16, DType::f32};

bool has_byte_codes(const ConstView& weight) { return !weight.is_packed() && size_of(weight.type) == 1; }

void check_operands(const ConstView& x, const ConstView& weight) {
  const Argument input{"linear", "x", x};
  input.require_addressable();
  input.require_type(kWideFloats);
  const Argument stored{"linear", "weight", weight};
  stored.require_addressable(Takes::batch_or_packed);
  stored.require_batch(1);
  if (x.cols != weight.cols) {
    fail(ErrorKind::argument, "linear: x is (M,K) and weight is (N,K), but they are ({},{}) and ({},{})",
         x.rows, x.cols, weight.rows, weight.cols);
  }
}

/// Returns whether the weight has block scales.
bool check_scales(const ConstView& weight, const LinearOptions& options) {
  if (options.input_scale) {
    const Argument scale{"linear", "input_scale", *options.input_scale};
    scale.require_addressable();
    scale.require_type(kWideFloats);
    scale.require_shape(1, 1);
  }
  if (!options.weight_scale) {
    if (has_byte_codes(weight))
      fail(ErrorKind::argument, "linear: a weight in {} needs its weight_scale", name_of(weight.type));
    return false;
  }
  if (weight.is_packed())
    fail(ErrorKind::argument, "linear: a packed weight has its own scales, but weight_scale was given too");
  const Argument scale{"linear", "weight_scale", *options.weight_scale};
  scale.require_addressable();
  scale.require_type(kWideFloats);
  const auto [rows, cols] = std::pair(scale.view.rows, scale.view.cols);
  if (cols == 1 && (rows == 1 || rows == weight.rows)) return false;
  const std::pair blocks{ceil_div(weight.rows, kScaleBlock), ceil_div(weight.cols, kScaleBlock)};
  if (std::pair(rows, cols) == blocks) return true;
  fail(ErrorKind::argument,
       "linear: weight_scale must be one number, ({},1) per channel or ({},{}) per block, but it is ({},{})",
       weight.rows, blocks.first, blocks.second, rows, cols);
}

/// How x is quantised, if it is.
std::optional<Granularity> granularity_of(const ConstView& weight, const LinearOptions& options,
                                          bool has_block_scales) {
  if (!options.quantize_input.value_or(has_byte_codes(weight))) {
    if (options.input_scale || options.granularity)
      fail(ErrorKind::argument, "linear: input_scale and granularity are for an x that is quantised");
    return std::nullopt;
  }
  if (!has_byte_codes(weight) && !weight.is_packed()) {
    fail(ErrorKind::type, "linear: x is quantised only for a quantised weight, but weight is {}",
         name_of(weight.type));
  }
  if (options.granularity) return options.granularity;
  return options.input_scale ? Granularity::tensor
         : has_block_scales  ? Granularity::group
                             : Granularity::token;
}

/// Inputs take the FP8 type with three mantissa bits, also beside an E5M2 weight.
DType input_code_type(const ConstView& weight) {
  if (weight.is_packed()) return DType::e4m3;
  return weight.type == DType::i8 ? DType::i8 : is_fnuz(weight.type) ? DType::e4m3fnuz : DType::e4m3;
}

/// Hopper reads group scales fastest where they are M-major, with M padded to a multiple of four.
View scales_of(const ConstView& x, Granularity granularity) {
  if (granularity == Granularity::group)
    return {nullptr, DType::f32, x.rows, ceil_div(x.cols, kScaleBlock), 1, round_up(x.rows, 4)};
  return {nullptr, DType::f32, granularity == Granularity::tensor ? 1 : x.rows, 1};
}

/// The FP32 copy that a 16-bit scale needs. For any other scale, it is empty.
View widened(const std::optional<ConstView>& scale) {
  return scale && scale->type != DType::f32 ? View{nullptr, DType::f32, scale->rows, scale->cols} : View{};
}

/// Points the views at their parts of one borrowed buffer, which it returns.
Buffer place(std::initializer_list<View*> views, const Context& context, const LinearOptions& options) {
  const auto room = [](const View& view) {
    return view.empty()
               ? 0
               : round_up(((view.rows - 1) * view.row_stride + (view.cols - 1) * view.col_stride + 1) *
                              size_of(view.type),
                          256);
  };
  std::size_t bytes = 0;
  for (const View* view : views) bytes += room(*view);
  if (bytes == 0) return nullptr;
  Buffer memory = borrow_from(options.allocator, static_cast<std::int64_t>(bytes), options.stream);
  if (!memory) memory = detail::backend_of(context).borrow(bytes, options.stream);
  auto* next = static_cast<std::byte*>(memory.get());
  for (View* view : views) view->data = std::exchange(next, next + room(*view));
  return memory;
}

/// A product with no K gives its residual, in the type of its result.
ConstView in_f32(const ConstView& scale, const View& copy, const Context& context, const Options& product) {
  if (scale.type == DType::f32) return scale;
  matmul(copy, {nullptr, DType::f32, copy.rows, 0}, {nullptr, DType::f32, 0, copy.cols}, context,
         {.residual = scale, .pdl = product.pdl, .stream = product.stream});
  return copy;
}

/// Fills `a`, and any `scale_a`, in one kernel.
void normalize_and_quantize(const View& a, const View& scale_a, const ConstView& x, const Context& context,
                            const std::optional<InputNorm>& norm, QuantizeOptions steps) {
  if (norm) {
    steps.norm_weight = norm->weight;
    steps.epsilon = norm->epsilon;
    steps.add = norm->add;
  }
  if (size_of(a.type) == 1) return quantize(a, scale_a, x, context, steps);
  rms_norm(a, x, steps.norm_weight.value_or(ConstView{}), context,
           {steps.epsilon, steps.pdl, steps.stream, steps.prefetch, steps.add, steps.batch_invariant});
}

}  // namespace

void linear(const View& y, const ConstView& x, const ConstView& weight, const Context& context,
            const LinearOptions& options) {
  check_operands(x, weight);
  const std::optional<Granularity> granularity =
      granularity_of(weight, options, check_scales(weight, options));
  const ConstView b = weight.transposed();
  const auto scale_b =
      options.weight_scale ? std::optional(options.weight_scale->transposed()) : std::nullopt;

  const bool rewrites_x = granularity || options.norm;
  View rewritten;
  if (rewrites_x)
    rewritten = {nullptr, granularity ? input_code_type(weight) : x.type, x.rows, x.cols,
                 round_up(x.cols, 16)};
  View scale_a =
      granularity && !options.input_scale ? scales_of(x, *granularity) : widened(options.input_scale);
  View wide_scale_b = widened(scale_b);
  const Buffer scratch = place({&rewritten, &scale_a, &wide_scale_b}, context, options);

  // The previous kernel may be the one that last used the borrowed memory. A product cannot start until the
  // kernel that rewrites x has seen all earlier work complete, whatever wrote the weight.
  Options product{.bias = options.bias,
                  .residual = options.residual,
                  .activation = options.activation,
                  .limit = options.limit,
                  .interleaved = options.interleaved,
                  .pdl = scratch && options.pdl == Pdl::no_wait ? Pdl::on : options.pdl,
                  .constant_b = rewrites_x || (options.constant_weight && wide_scale_b.empty()),
                  .batch_invariant = options.batch_invariant,
                  .stream = options.stream,
                  .allocator = options.allocator};
  if (scale_b) product.scale_b = in_f32(*scale_b, wide_scale_b, context, product);
  if (options.input_scale) {
    // quantize() only reads a static scale.
    scale_a = {const_cast<void*>(in_f32(*options.input_scale, scale_a, context, product).data), DType::f32, 1,
               1};
  }
  if (granularity) product.scale_a = scale_a;
  const ConstView a = rewrites_x ? ConstView(rewritten) : x;

  if (options.norm && options.norm->add) {
    // A mistake must be found before the sum is stored.
    Argument{"linear", "y", y}.require_apart_from({"linear", "sum", options.norm->add->sum});
    Problem::of(y, a, b, product);
  }
  if (rewrites_x) {
    normalize_and_quantize(rewritten, scale_a, x, context, options.norm,
                           {.granularity = granularity.value_or(Granularity::token),
                            .static_scale = options.input_scale.has_value(),
                            .pdl = product.pdl,
                            .stream = options.stream,
                            .prefetch = b,
                            .batch_invariant = options.batch_invariant || is_always_batch_invariant()});
  }
  if (options.communicator != nullptr) return matmul_all_reduce(y, a, b, *options.communicator, product);
  matmul(y, a, b, context, product);
}

}  // namespace matmux
