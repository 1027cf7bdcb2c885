#include "tools/problem_form.hpp"

#include <algorithm>

#include "support/fail.hpp"
#include "support/text.hpp"

namespace matmux::tools {

namespace {

Problem with_weights(Problem problem, const std::string& weights, std::optional<std::int64_t> group) {
  for (const Format format : {Format::int4, Format::mxfp4, Format::nvfp4, Format::lossless}) {
    const DType scale_type = size_of(problem.a.type) == 1 ? DType::bf16 : problem.a.type;
    if (equal_ignoring_case(weights, name_of(format)))
      return problem.with(packing_of(
          format, group >= problem.k && format == Format::int4 ? std::nullopt : group, scale_type));
  }
  try {
    const bool is_k_by_n = problem.b.layout == Layout::mn_major || problem.b.layout == Layout::strided;
    const Operand b =
        Problem::packed(problem.m, problem.n, problem.k, parse_dtype(weights), problem.ops, is_k_by_n).b;
    problem.b = {b.type, b.layout, problem.b.block_scaled};
    return problem;
  } catch (const Error&) {
    fail(ErrorKind::argument, "weights must be int4, mxfp4, nvfp4, lossless or an 8-bit type, but it is '{}'",
         weights);
  }
}

}  // namespace

Problem ProblemForm::problem(std::int64_t m, std::int64_t n, std::int64_t k) const {
  if (scales != "tensor" && scales != "token" && scales != "channel" && scales != "block") {
    fail(ErrorKind::argument, "scales must be tensor, token, channel or block, but it is '{}'", scales);
  }
  const DType input = dtype.empty() ? (weights.empty() ? DType::e4m3 : DType::bf16) : parse_dtype(dtype);
  EpilogueOps ops{.token_scale = scales == "token",
                  .channel_scale = scales == "token" || scales == "channel",
                  .has_bias = has_bias,
                  .activation = parse_activation(activation),
                  .has_residual = has_residual};
  ops.out = out_dtype.empty() ? default_output(input, ops != EpilogueOps{} || scales == "block")
                              : parse_dtype(out_dtype);
  const DType extras = size_of(ops.out) == 1 ? DType::bf16 : ops.out;
  if (has_bias) ops.bias = extras;
  if (has_residual) ops.residual = extras;
  // A scale for each of one token is a scale for the tensor, and a call with it gets that kernel.
  ops.token_scale &= m != 1;
  Problem packed = Problem::packed(m, n, k, input, ops, b_is_k_by_n);
  packed.a.block_scaled = packed.b.block_scaled = scales == "block";
  packed.fast_accum = fast_accum;
  packed.tf32 = tf32;
  packed.split_k = split_k;
  packed.config = forced();
  return weights.empty() ? packed : with_weights(packed, weights, group);
}

std::vector<Problem> ProblemForm::problems(std::span<const timing::Shape> shapes,
                                           std::vector<std::int64_t> ms) const {
  std::sort(ms.begin(), ms.end());
  ms.erase(std::unique(ms.begin(), ms.end()), ms.end());
  std::vector<Problem> all;
  all.reserve(shapes.size() * ms.size());
  for (const timing::Shape& shape : shapes) {
    for (const std::int64_t m : ms) all.push_back(problem(m, shape.n, shape.k));
  }
  return all;
}

}  // namespace matmux::tools
