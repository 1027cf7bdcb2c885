// Checks and describes a call of moe().
#include <algorithm>

#include "matmux/moe.hpp"
#include "matmux/pack.hpp"
#include "plan/moe.hpp"
#include "plan/validate.hpp"
#include "support/fail.hpp"

namespace matmux {
namespace {

constexpr std::string_view kOperation = "moe";
constexpr std::initializer_list<DType> kWideFloats = {DType::bf16, DType::f16, DType::f32};
constexpr std::int64_t kMostTopK = 4096;

struct Names {
  std::string_view weight, scale, bias;
};

void check_experts(const Experts& experts, const Names& names, const Argument& y, DType x,
                   std::int64_t count) {
  const auto check = [&](const Argument& argument, Takes takes) {
    argument.require_addressable(takes);
    argument.require_batch_or_one(count);
    y.require_apart_from(argument);
  };
  const ConstView& weight = experts.weight;
  check({kOperation, names.weight, weight}, Takes::batch_or_packed);
  if (weight.is_packed() && (weight.col_stride != 1 || !experts.scale.is_one()))
    fail(ErrorKind::argument, "moe: a packed {} is (N,K), as pack() gave it, and takes no {}", names.weight,
         names.scale);
  if (!weight.is_packed() && weight.type != x && (size_of(weight.type) != 1 || size_of(x) != 2)) {
    fail(
        ErrorKind::type,
        "moe: {} must have x's type, or be packed, or have 8 bits under a 16-bit x, but x is {} and it is {}",
        names.weight, name_of(x), name_of(weight.type));
  }
  if (const std::optional<ConstView>& scale = experts.scale.tensor) {
    check({kOperation, names.scale, *scale}, Takes::batch);
    Argument{kOperation, names.scale, *scale}.require_type({DType::f32});
    const std::pair shape{scale->rows, scale->cols},
        blocks{ceil_div(weight.rows, kScaleBlock), ceil_div(weight.cols, kScaleBlock)};
    if (shape != blocks && (scale->cols != 1 || (scale->rows != 1 && scale->rows != weight.rows))) {
      fail(ErrorKind::argument,
           "moe: an expert's {} must be one number, ({},1) per channel or ({},{}) per block, but it is "
           "({},{})",
           names.scale, weight.rows, blocks.first, blocks.second, scale->rows, scale->cols);
    }
  }
  if (experts.bias) {
    const Argument bias{kOperation, names.bias, *experts.bias};
    check(bias, Takes::batch);
    bias.require_shape(1, weight.rows);
    bias.require_type(kWideFloats);
  }
}

void check_tokens(const Argument& y, const ConstView& x, const Indices& ids, const ConstView& weights,
                  const std::optional<ConstView>& residual) {
  require_addressable(kOperation, "ids", ids);
  if (ids.rows != x.rows || ids.cols > kMostTopK) {
    fail(ErrorKind::argument,
         "moe: ids must have a row for each of x's {} tokens, and at most {} columns, but it is ({},{})",
         x.rows, kMostTopK, ids.rows, ids.cols);
  }
  y.require_addressable();
  y.require_distinct_elements();
  y.require_shape(x.rows, x.cols);
  y.require_type(kWideFloats);
  y.require_apart_from({kOperation, "ids", words_of(ids)});
  const auto check = [&](const Argument& input, std::int64_t cols, bool may_be_y) {
    input.require_addressable();
    input.require_shape(x.rows, cols);
    input.require_type(kWideFloats);
    if (!may_be_y || !is_same(input.view, y.view)) y.require_apart_from(input);
  };
  check({kOperation, "x", x}, x.cols, true);
  check({kOperation, "weights", weights}, ids.cols, false);
  if (residual) check({kOperation, "residual", *residual}, x.cols, true);
}

}  // namespace

Options product_options(const Experts& experts, const MoeOptions& options, bool is_gate_up) {
  Options own{.scale_b = experts.scale,
              .bias = experts.bias,
              .pdl = options.pdl == Pdl::no_wait
                         ? Pdl::on
                         : options.pdl,  // The previous call may have had this scratch.
              .constant_b = options.constant_b,
              .batch_invariant = options.batch_invariant,
              .config = is_gate_up ? options.gate_up_config : options.down_config,
              .stream = options.stream,
              .allocator = options.allocator};
  if (own.scale_b.tensor) own.scale_b.tensor = own.scale_b.tensor->transposed();
  if (is_gate_up) {
    own.activation = options.activation;
    own.limit = options.limit;
    own.interleaved = options.interleaved;
  } else {
    own.residual = options.residual;
    own.constant_b = true;  // Whatever wrote the weights ended before the first product began.
  }
  return own;
}

MoeProblem MoeProblem::of(const ConstView& y, const ConstView& x, const Experts& gate_up, const Experts& down,
                          const Indices& ids, const ConstView& weights, const MoeOptions& options) {
  const Argument output{kOperation, "y", y};
  check_tokens(output, x, ids, weights, options.residual);
  const std::int64_t experts = gate_up.weight.batch, middle = down.weight.cols;
  if (experts < 1 || experts > kMostExperts)
    fail(ErrorKind::argument, "moe: it takes from 1 to {} experts, but gate_up has {}", kMostExperts,
         experts);
  Argument{kOperation, "down", down.weight}.require_batch(experts);
  check_experts(gate_up, {"gate_up", "gate_up_scale", "gate_up_bias"}, output, x.type, experts);
  check_experts(down, {"down", "down_scale", "down_bias"}, output, x.type, experts);
  const std::int64_t lines = is_gated(options.activation) ? 2 * middle : middle;
  if (gate_up.weight.rows != lines || gate_up.weight.cols != x.cols || down.weight.rows != x.cols) {
    fail(ErrorKind::argument,
         "moe: with x of ({},{}) and {}, an expert's gate_up must be ({},H) and its down (H,I), where H is "
         "{}, but they are ({},{}) and ({},{})",
         x.rows, x.cols, name_of(options.activation), is_gated(options.activation) ? "2I" : "I", x.cols,
         gate_up.weight.rows, gate_up.weight.cols, down.weight.rows, middle);
  }

  const ConstView between = scratch_matrix(nullptr, x.type, x.rows, middle);
  MoeProblem problem{describe_product(kOperation, between, x, gate_up.weight.transposed(),
                                      product_options(gate_up, options, true)),
                     describe_product(kOperation, y, between, down.weight.transposed(),
                                      product_options(down, options, false)),
                     experts, ids.cols, options.sorts};
  // The kernel that gathers rows counts 16 bytes at a time, in 32 bits.
  if (x.rows > 1 &&
      double(std::min(x.rows, problem.most_tokens())) * double(x.row_stride) * size_of(x.type) >= 0x1p35 &&
      problem.gate_up.a.layout == Layout::k_major)
    problem.gate_up.a.layout = Layout::k_major_unaligned;
  validate(problem.gate_up, kOperation);
  validate(problem.down, kOperation);
  return problem;
}

MoeProblem MoeProblem::with_tokens(std::int64_t tokens) const {
  MoeProblem problem = *this;
  problem.gate_up.m = problem.down.m = tokens;
  return problem;
}

std::int64_t MoeProblem::most_tokens() const {
  constexpr std::int64_t most_bytes = 1 << 30, most_pairs = 1 << 18;
  const std::int64_t pair_bytes = std::max<std::int64_t>((down.n + down.k) * size_of(down.a.type), 1);
  return std::max<std::int64_t>(
      std::min(most_bytes / pair_bytes, most_pairs) / std::max<std::int64_t>(top_k, 1), 1);
}

std::string describe(const MoeProblem& p) {
  const Operand& weight = p.gate_up.b;
  return fmt::format("{} tokens through {} of {} experts, (H,I) = ({},{}), {} x {}{}, {}", p.gate_up.m,
                     p.top_k, p.experts, p.down.n, p.down.k, name_of(p.gate_up.a.type),
                     weight.packing.is_packed() ? name_of(weight.packing.format) : name_of(weight.type),
                     weight.block_scaled ? " in blocks" : "", name_of(p.gate_up.ops.activation));
}

}  // namespace matmux
