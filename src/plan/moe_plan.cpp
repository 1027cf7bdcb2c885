// Chooses between moe()'s two paths, plans its products, and lays out its scratch memory.
#include <algorithm>
#include <cmath>
#include <utility>

#include "plan/groups.hpp"
#include "plan/moe.hpp"
#include "plan/packing.hpp"
#include "plan/passes.hpp"
#include "plan/ranked_rows.hpp"
#include "support/fail.hpp"

namespace matmux {
namespace {

using Product = MoePlan::Product;

constexpr double kPassUs = 2;
constexpr std::int64_t kMostUnsortedPairs = 128;

bool is_quantized(const Operand& weight) { return size_of(weight.type) == 1 && !weight.packing.is_packed(); }

DType quantized_type(DType weight) {
  return weight == DType::i8 ? DType::i8 : is_fnuz(weight) ? DType::e4m3fnuz : DType::e4m3;
}

Product by_pairs(const MoeProblem& layer, Problem product, Grouping grouping) {
  product.grouping = grouping;
  product.groups = layer.experts;
  product.top_k = layer.top_k;
  product.batch = std::exchange(product.m, 1) * (grouping == Grouping::pairs ? layer.top_k : 1);
  if (is_quantized(product.b)) {
    product.wide_a = std::exchange(product.a.type, quantized_type(product.b.type));
    product.a.block_scaled = true;
  }
  return {product, {}};
}

/// With a row for each pair.
Problem sorted_by_expert(const MoeProblem& layer, const Problem& dense) {
  Problem p = dense.grouped(Grouping::sorted, layer.experts);
  p.m *= layer.top_k;
  p.top_k = layer.top_k;
  return p;
}

/// Adds the pass that writes the product's input, if that must be quantised or copied.
Product with_input_pass(Problem p, bool scatters) {
  const bool quantizes = is_quantized(p.b), by_groups = quantizes && p.b.block_scaled;
  if (!quantizes && !scatters) return {p, {}};
  const Quantization pass{.in = p.a.type,
                          .out = quantizes ? quantized_type(p.b.type) : p.a.type,
                          .granularity = by_groups ? Granularity::group : Granularity::token,
                          .is_aligned = p.k % 8 == 0 && p.a.layout == Layout::k_major,
                          .scatters = scatters};
  p.a = {.type = pass.out, .block_scaled = by_groups};
  p.ops.token_scale = quantizes && !by_groups;
  return {p, {}, pass};
}

/// Gathering is slower than TMA, and is repeated for each tile along N. So where the tensor cores are the
/// limit and the experts are wide, a sorted copy of x pays.
Product gate_up_by_experts(const MoeProblem& layer) {
  constexpr std::int64_t fewest_rows_an_expert = 256, narrowest = 4096;
  Problem p = sorted_by_expert(layer, layer.gate_up);
  const bool copies = !p.batch_invariant && p.n >= narrowest && p.k > 0 &&
                      ranked_rows(p) >= fewest_rows_an_expert * layer.experts;
  if (!copies) p.grouping = Grouping::gathered;
  return with_input_pass(p, copies);
}

/// It writes each pair's term, in x's type.
Product down_by_experts(const MoeProblem& layer) {
  Problem p = sorted_by_expert(layer, layer.down);
  p.ops.out = p.a.type;
  p.ops.has_residual = false;
  p.ops.residual = EpilogueOps{}.residual;
  p.ops.vectorized = p.n % 4 == 0;
  p.c_is_aligned = true;
  return with_input_pass(p, false);
}

/// Unsorted pairs save the passes, but read an expert once for each token that chose it.
bool prefers_pairs(const MoeProblem& layer, const Device& device) {
  const Problem& p = layer.gate_up;
  if (p.batch_invariant || p.m * layer.top_k > kMostUnsortedPairs) return false;
  const auto experts = double(layer.experts), pairs = double(p.m * layer.top_k);
  const double distinct =
      experts * (1 - std::pow(std::max(1 - double(layer.top_k) / experts, 0.0), double(p.m)));
  const double expert_bytes = double(p.k) * double(p.n + layer.down.k) * bytes_per_element(p.b);
  return (pairs - distinct) * expert_bytes / memory_bytes_per_us(device) < 3 * kPassUs;
}

class Allotment {
 public:
  explicit Allotment(std::int64_t start = 0) : end_(start) {}

  std::int64_t take(std::int64_t bytes) { return std::exchange(end_, end_ + round_up(bytes, 256)); }
  std::int64_t take(DType type, std::int64_t rows, std::int64_t cols) {
    return take(rows * scratch_matrix(nullptr, type, rows, cols).row_stride * size_of(type));
  }
  std::int64_t take_scales(const Problem& product, std::int64_t rows) {
    return take(4 * rows * scratch_scales(nullptr, product, rows).cols);
  }
  [[nodiscard]] std::int64_t end() const { return end_; }

 private:
  std::int64_t end_;
};

/// What is dead by the time of the down product lies where that writes its terms.
MoeScratch lay_out(const MoeProblem& layer, const MoePlan& plan) {
  const Problem &gate_up = plan.gate_up.problem, &down = plan.down.problem;
  const std::int64_t tokens = layer.gate_up.m, pairs = tokens * layer.top_k;
  const DType wide = layer.down.a.type;
  MoeScratch scratch;
  Allotment lasting;
  if (!plan.sorts) {
    scratch.middle = lasting.take(wide, pairs, down.k);
    scratch.bytes = lasting.end();
    return scratch;
  }
  scratch.tokens = lasting.take(4 * pairs);
  scratch.places = lasting.take(4 * pairs);
  scratch.lists[0] = lasting.take(list_bytes(plan.gate_up.plan.config, gate_up));
  scratch.lists[1] = lasting.take(list_bytes(plan.down.plan.config, down));
  if (plan.down.quantization) {
    scratch.quantized_middle = lasting.take(down.a.type, pairs, down.k);
    scratch.scales_of_middle = lasting.take_scales(down, pairs);
  } else {
    scratch.middle = lasting.take(wide, pairs, down.k);
  }
  Allotment early(lasting.end());
  if (plan.down.quantization) scratch.middle = early.take(wide, pairs, down.k);
  if (plan.gate_up.quantization) {
    const std::int64_t rows = plan.gate_up.quantization->scatters ? pairs : tokens;
    scratch.quantized_x = early.take(gate_up.a.type, rows, gate_up.k);
    scratch.scales_of_x = early.take_scales(gate_up, rows);
  }
  scratch.terms = lasting.take(wide, pairs, down.n);
  scratch.bytes = std::max(lasting.end(), early.end());
  return scratch;
}

}  // namespace

double MoePlan::estimated_us() const {
  const int passes =
      sorts ? 2 + int{gate_up.quantization.has_value()} + int{down.quantization.has_value()} : 0;
  return gate_up.plan.estimated_us + down.plan.estimated_us + passes * kPassUs;
}

MoePlan plan(const MoeProblem& problem, const Device& device, const TuningTable& table) {
  if (problem.experts < 1 || problem.experts > kMostExperts || problem.top_k < 0) {
    fail(ErrorKind::argument, "plan: a layer takes from 1 to {} experts, but it sends a token to {} of {}",
         kMostExperts, problem.top_k, problem.experts);
  }
  const MoeProblem layer = problem.with_tokens(std::min(problem.gate_up.m, problem.most_tokens()));
  MoePlan chosen{.sorts = false,
                 .gate_up = by_pairs(layer, layer.gate_up, Grouping::pairs),
                 .down = by_pairs(layer, layer.down, Grouping::summed_pairs)};
  chosen.sorts = layer.sorts.has_value() ? *layer.sorts
                                         : layer.top_k == 0 || !prefers_pairs(layer, device) ||
                                               !can_serve(chosen.gate_up.problem, device) ||
                                               !can_serve(chosen.down.problem, device);
  if (!chosen.sorts && layer.gate_up.batch_invariant)
    fail(ErrorKind::argument, "plan: a batch-invariant layer always sorts, but sorts is false");
  if (chosen.sorts) {
    chosen.gate_up = gate_up_by_experts(layer);
    chosen.down = down_by_experts(layer);
    const EpilogueOps& last = layer.down.ops;
    chosen.sum_ops = {.out = last.out,
                      .has_residual = last.has_residual,
                      .residual = last.residual,
                      .vectorized = last.vectorized};
  }
  for (Product* product : {&chosen.gate_up, &chosen.down})
    product->plan = plan(product->problem, device, table);
  chosen.scratch = lay_out(layer, chosen);
  return chosen;
}

}  // namespace matmux
