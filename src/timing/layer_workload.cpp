#include "timing/layer_workload.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "plan/moe.hpp"
#include "plan/packing.hpp"
#include "support/fail.hpp"

namespace matmux::timing {
namespace {

double expert_bytes(const MoeProblem& p) {
  return double(p.gate_up.k) * double(p.gate_up.n + p.down.k) * bytes_per_element(p.gate_up.b);
}

MoeProblem checked(const MoeProblem& p) {
  require_timeable(p.gate_up.grouped(Grouping::offsets, p.experts));
  if (p.top_k < 1 || p.top_k > p.experts)
    fail(ErrorKind::argument,
         "a layer to be timed sends each token to from 1 to all of its experts, but this is {}", describe(p));
  return p;
}

std::vector<std::int64_t> draw_routing(const MoeProblem& p, std::mt19937& random) {
  std::vector<std::int64_t> experts(p.experts), ids;
  std::ranges::iota(experts, 0);
  for (std::int64_t token = 0; token < p.gate_up.m; ++token) {
    for (std::int64_t slot = 0; slot < p.top_k; ++slot) {
      std::swap(experts[slot], experts[slot + random() % (p.experts - slot)]);
      ids.push_back(experts[slot]);
    }
  }
  return ids;
}

}  // namespace

LayerWorkload::LayerWorkload(OperandPool& pool, const MoeProblem& problem)
    : pool_(pool),
      problem_(checked(problem)),
      constants_(pool.context()),
      gate_up_(pool, problem.gate_up, problem.experts,
               rotation_for(double(problem.experts) * expert_bytes(problem))),
      down_(pool, problem.down, problem.experts,
            rotation_for(double(problem.experts) * expert_bytes(problem))),
      extras_{extras_for(problem.gate_up), extras_for(problem.down)},
      x_(pool.context(), problem.gate_up.a.type, problem.gate_up.m, problem.gate_up.k, {.packed = true}),
      routing_weights_(
          constants_.make(DType::f32, problem.gate_up.m, problem.top_k, 1 / float(problem.top_k))),
      y_memory_(context().allocate(problem.down.m * problem.down.n * size_of(problem.down.ops.out))),
      y_{y_memory_.get(), problem.down.ops.out, problem.down.m, problem.down.n} {
  const std::int64_t tokens = y_.rows;
  std::mt19937 random(1);
  // The gates are then about 1, so that no intermediate value leaves the range of FP16.
  std::normal_distribution<float> normal(0, 1 / std::sqrt(float(y_.cols)));
  std::vector<float> values(1 << 16);
  std::ranges::generate(values, [&] { return normal(random); });
  x_.fill([&](auto, auto) { return values[random() % values.size()]; });
  if (problem.down.ops.has_residual)
    residual_ = constants_.make(problem.down.ops.residual, tokens, y_.cols, kResidual);
  const double bytes_read = double(std::min(problem.experts, tokens * problem.top_k)) * expert_bytes(problem);
  while (std::ssize(routings_) < rotation_for(bytes_read))
    routings_.emplace_back(context(), tokens, problem.top_k, false).assign(draw_routing(problem, random));
  expected_ = {expected_for(0), expected_for(tokens - 1)};
}

Experts LayerWorkload::extras_for(const Problem& p) {
  Experts extras;
  const float scale = p.b.type == DType::i8 ? 1 / 32.0F : 1;
  if (p.b.block_scaled) {
    extras.scale = constants_.make(DType::f32, ceil_div(p.n, kScaleBlock), ceil_div(p.k, kScaleBlock), scale);
  } else if (!p.b.packing.is_packed()) {
    extras.scale = p.ops.channel_scale ? Scale(constants_.make(DType::f32, p.n, 1, scale)) : Scale(scale);
  }
  if (p.ops.has_bias) extras.bias = constants_.make(p.ops.bias, 1, p.n, kBias);
  return extras;
}

std::array<Experts, 2> LayerWorkload::experts(std::int64_t copy) const {
  std::array<Experts, 2> both = extras_;
  both[0].weight = gate_up_.copy(copy).transposed();
  both[1].weight = down_.copy(copy).transposed();
  return both;
}

MoeOptions LayerWorkload::complete(MoeOptions options) const {
  const Problem& first = problem_.gate_up;
  options.activation = first.ops.activation;
  options.limit = first.ops.has_limit ? std::optional(kLimit) : std::nullopt;
  options.interleaved = first.ops.interleaved;
  options.residual = residual_;
  options.batch_invariant = first.batch_invariant;
  if (!options.sorts) options.sorts = problem_.sorts;
  if (!options.gate_up_config) options.gate_up_config = first.config;
  if (!options.down_config) options.down_config = problem_.down.config;
  return options;
}

MoeProblem LayerWorkload::packed_problem() const {
  const auto [gate_up, down] = experts(0);
  return MoeProblem::of(y_, x_.device(), gate_up, down, routings_[0].device(), routing_weights_,
                        complete({}));
}

void LayerWorkload::enqueue(const MoeOptions& options, std::int64_t call) const {
  pool_.interrupt();
  const auto [gate_up, down] = experts(call);
  moe(y_, x_.device(), gate_up, down, routings_[call % std::ssize(routings_)].device(), routing_weights_,
      context(), complete(options));
}

std::vector<double> LayerWorkload::expected_for(std::int64_t token) const {
  const auto both = experts(0);
  const verify::MirroredMatrix middle(context(), x_.device().type, 1, problem_.down.k);
  const verify::MirroredMatrix term(context(), DType::f32, 1, y_.cols);
  const auto project = [&](const View& to, const ConstView& from, int which, std::int64_t expert) {
    Options options = product_options(both[which], complete({}), which == 0);
    options.residual.reset();
    options.config.reset();
    options.constant_b = false;
    matmul(to, from, both[which].weight.matrix(expert).transposed(), context(), options);
  };
  std::vector<double> y(y_.cols, residual_ ? kResidual : 0);
  for (std::int64_t slot = 0; slot < problem_.top_k; ++slot) {
    const std::int64_t expert = routings_[0].at(token, slot);
    project(middle.device(), x_.device().block(token, 0, 1, y_.cols), 0, expert);
    project(term.device(), middle.device(), 1, expert);
    std::ranges::transform(y, fetch_row(context(), term.device(), 0), y.begin(),
                           [&](double sum, double value) { return sum + value / double(problem_.top_k); });
  }
  return y;
}

std::optional<std::string> LayerWorkload::check(const MoeOptions& options) const {
  const std::array<std::int64_t, 2> tokens{0, y_.rows - 1};
  const std::vector<unsigned char> poison(y_.cols * size_of(y_.type), verify::kPoison);
  for (const std::int64_t token : tokens)
    context().upload(y_.address(token, 0), poison.data(), poison.size());
  enqueue(options, 0);

  // 8-bit experts quantise their inputs, and the dense products do not.
  const Operand& weight = problem_.gate_up.b;
  const double allowed = size_of(weight.type) == 1 && !weight.packing.is_packed() ? 0.15 : 0.03;
  for (int i = 0; i < 2; ++i) {
    const std::vector<double> found = fetch_row(context(), y_, tokens[i]);
    double error = 0, size = 0;
    for (std::size_t n = 0; n < found.size(); ++n) {
      error += std::pow(found[n] - expected_[i][n], 2);
      size += std::pow(expected_[i][n], 2);
    }
    if (!(error <= allowed * allowed * size))
      return fmt::format("token {} of y is off by {:.3g} of its norm", tokens[i], std::sqrt(error / size));
  }
  return std::nullopt;
}

RecordedCalls LayerWorkload::record(const MoeOptions& options) const {
  const std::int64_t calls =
      calls_in_a_replay(plan(problem_, context().device()).estimated_us(), std::ssize(routings_));
  return {context().record([this, options, calls](Stream stream) {
            MoeOptions own = options;
            own.stream = stream;
            for (std::int64_t call = 0; call < calls; ++call) enqueue(own, call);
          }),
          calls};
}

}  // namespace matmux::timing
