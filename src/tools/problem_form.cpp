#include "tools/problem_form.hpp"

#include <algorithm>

#include "plan/validate.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace matmux::tools {
namespace {

void refuse_if(bool is_wrong, std::string_view rule) {
  if (is_wrong) fail(ErrorKind::argument, "{}", rule);
}

/// Format::plain for an 8-bit type, or for no `weights` at all.
Format format_of(const ProblemForm& form) {
  for (const Format format : {Format::int4, Format::mxfp4, Format::nvfp4, Format::lossless}) {
    if (equal_ignoring_case(form.weights, name_of(format))) return format;
  }
  return Format::plain;
}

DType plain_weight_type(const std::string& weights) {
  try {
    if (const DType type = parse_dtype(weights); size_of(type) == 1) return type;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the message below names the formats too
  }
  fail(ErrorKind::argument, "weights must be int4, mxfp4, nvfp4, lossless or an 8-bit type, but it is '{}'",
       weights);
}

Packing packing_for(const ProblemForm& form, DType input, std::int64_t k) {
  const Format format = format_of(form);
  refuse_if(format != Format::int4 && (form.has_zero_points || !form.scale_dtype.empty()),
            "zero points and a scale type go only with int4 weights");
  refuse_if(format == Format::plain && form.group, "a group goes only with packed weights");
  if (format == Format::plain) return {};
  refuse_if(form.b_is_k_by_n, "a packed weight is never stored (K,N)");
  refuse_if(form.scales == "channel", "a packed weight has its own scales, and takes none per channel");
  const DType scale_type = !form.scale_dtype.empty() ? parse_dtype(form.scale_dtype)
                           : size_of(input) == 1     ? DType::bf16
                                                     : input;
  refuse_if(size_of(scale_type) == 1 || is_integer(scale_type), "the scale type must be bf16, f16 or f32");
  const bool is_one_group = format == Format::int4 && form.group >= k;
  return packing_of(format, is_one_group ? std::nullopt : form.group, scale_type, form.has_zero_points);
}

/// The scales, bias and activation of a product.
EpilogueOps ops_of(const ProblemForm& form, Activation activation) {
  const std::string& scales = form.scales;
  if (scales != "tensor" && scales != "token" && scales != "channel" && scales != "block")
    fail(ErrorKind::argument, "scales must be tensor, token, channel or block, but it is '{}'", scales);
  return {.token_scale = scales == "token",
          .channel_scale = scales == "token" || scales == "channel",
          .has_bias = form.has_bias,
          .activation = activation,
          .has_limit = form.limit.has_value(),
          .interleaved = form.interleaved};
}

/// One product with the form's weights. The bias has the type of `bias_like`, and the residual c's.
Problem product_of(const ProblemForm& form, std::int64_t m, std::int64_t n, std::int64_t k, DType input,
                   EpilogueOps ops, DType bias_like) {
  const auto wide = [](DType type) { return size_of(type) == 1 ? DType::bf16 : type; };
  if (ops.has_bias) ops.bias = wide(bias_like);
  if (ops.has_residual) ops.residual = wide(ops.out);
  Problem problem = Problem::packed(m, n, k, input, ops, form.b_is_k_by_n);
  const Packing packing = packing_for(form, input, k);
  if (!form.weights.empty() && !packing.is_packed()) {
    const DType type = plain_weight_type(form.weights);
    problem.b = Problem::packed(m, n, k, type, {}, form.b_is_k_by_n).b;
  }
  // Wide activations over 8-bit weights have no scales of their own.
  problem.b.block_scaled = form.scales == "block";
  problem.a.block_scaled = problem.b.block_scaled && size_of(problem.b.type) == size_of(input);
  problem.batch_invariant |= form.batch_invariant;
  return problem.with(packing);
}

std::optional<Config> config_named(const std::string& name) {
  return name.empty() ? std::nullopt : std::optional(parse_config(name));
}

}  // namespace

std::optional<Config> ProblemForm::forced() const { return config_named(config); }

Problem ProblemForm::problem(std::int64_t m, std::int64_t n, std::int64_t k) const {
  refuse_if(top_k || sorts || !down_config.empty(), "top-k, sorts and a down config go only with experts");
  refuse_if(int{batch.has_value()} + int{offsets.has_value()} + int{counts.has_value()} > 1,
            "a product takes only one of batch, offsets and counts");
  const DType input = dtype.empty() ? (weights.empty() ? DType::e4m3 : DType::bf16) : parse_dtype(dtype);
  EpilogueOps ops = ops_of(*this, activation_or(Activation::none));
  ops.has_residual = has_residual;
  ops.out = out_dtype.empty() ? default_output(input, ops != EpilogueOps{} || scales == "block")
                              : parse_dtype(out_dtype);
  // A scale for each of one token is a scale for the tensor, and a call with it gets that kernel.
  ops.token_scale &= m != 1 || batch > 1 || counts > 1;
  Problem product = product_of(*this, m, n, k, input, ops, ops.out);
  product.fast_accum = fast_accum;
  product.tf32 = tf32;
  product.split_k = split_k;
  product.config = forced();
  if (batch && *batch != 1) product = product.grouped(Grouping::batched, *batch);
  if (offsets) product = product.grouped(Grouping::offsets, *offsets);
  if (counts) product = product.grouped(Grouping::counts, *counts);
  refuse_if(product.groups < 1, "there must be at least one matrix of b");
  validate(product, "plan");
  return product;
}

MoeProblem ProblemForm::layer(std::int64_t tokens, std::int64_t intermediate, std::int64_t hidden) const {
  refuse_if(!experts || !top_k, "a routed layer needs both its experts and its top-k");
  refuse_if(*top_k < 1 || *top_k > *experts, "top-k must be from 1 to the number of experts");
  refuse_if(batch || offsets || counts || split_k || fast_accum || tf32 || b_is_k_by_n || scales == "token",
            "a routed layer takes no batch, offsets, counts, split-k, fast accumulation, TF32, (K,N) weights "
            "or token scales");
  const DType input = dtype.empty() ? DType::bf16 : parse_dtype(dtype);
  const DType output = out_dtype.empty() ? input : parse_dtype(out_dtype);
  refuse_if(size_of(input) == 1 || size_of(output) == 1,
            "a routed layer takes and gives bf16, f16 or f32; name the type of 8-bit experts as the weights");
  refuse_if(intermediate < 0 || intermediate > kMaxExtent,
            "the intermediate size must be from 0 to 2^31 - 1");

  EpilogueOps first = ops_of(*this, activation_or(Activation::swiglu));
  first.out = input;
  // One scale for each expert is read as a channel's is.
  first.channel_scale |= scales == "tensor" && !weights.empty() && format_of(*this) == Format::plain;
  const EpilogueOps second{.out = output,
                           .channel_scale = first.channel_scale,
                           .has_bias = has_bias,
                           .has_residual = has_residual};
  MoeProblem layer{product_of(*this, tokens, intermediate * (is_gated(first.activation) ? 2 : 1), hidden,
                              input, first, input),
                   product_of(*this, tokens, hidden, intermediate, input, second, input), *experts, *top_k,
                   sorts};
  // What passes between the products is in scratch memory, whose rows are always aligned.
  layer.gate_up.c_is_aligned = true;
  layer.down.a.layout = Layout::k_major;
  layer.gate_up.config = forced();
  layer.down.config = config_named(down_config);
  validate(layer.gate_up, "plan");
  return layer;
}

std::vector<Size> sizes_of(std::span<const timing::Shape> shapes, std::vector<std::int64_t> ms) {
  std::sort(ms.begin(), ms.end());
  ms.erase(std::unique(ms.begin(), ms.end()), ms.end());
  std::vector<Size> all;
  all.reserve(shapes.size() * ms.size());
  for (const timing::Shape& shape : shapes) {
    for (const std::int64_t m : ms) all.push_back({m, shape.n, shape.k});
  }
  return all;
}

std::vector<Problem> ProblemForm::problems(std::span<const Size> sizes) const {
  std::vector<Problem> all;
  for (const auto [m, n, k] : sizes) all.push_back(problem(m, n, k));
  return all;
}

std::vector<MoeProblem> ProblemForm::layers(std::span<const Size> sizes) const {
  std::vector<MoeProblem> all;
  for (const auto [m, n, k] : sizes) all.push_back(layer(m, n, k));
  return all;
}

std::vector<std::int64_t> ProblemForm::tuning_ms(const Device& device) const {
  std::vector<std::int64_t> ms = timing::worth_timing(timing::kTuningM, device);
  // A few tokens take kernels of their own.
  if (is_layer()) ms.insert(ms.begin(), {1, 2, 4});
  return ms;
}

}  // namespace matmux::tools
