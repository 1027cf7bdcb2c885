#include "tools/problem_form.hpp"

#include <algorithm>

#include "support/fail.hpp"

namespace matmux::tools {

Problem ProblemForm::problem(std::int64_t m, std::int64_t n, std::int64_t k) const {
  if (scales != "tensor" && scales != "token" && scales != "channel" && scales != "block") {
    fail(ErrorKind::argument, "scales must be tensor, token, channel or block, but it is '{}'", scales);
  }
  const DType input = dtype.empty() ? DType::e4m3 : parse_dtype(dtype);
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
  return packed;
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
