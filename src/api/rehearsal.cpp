#include "matmux/rehearsal.hpp"

#include <algorithm>
#include <bit>
#include <ranges>
#include <set>
#include <utility>

#include "plan/ranked_rows.hpp"
#include "support/fail.hpp"
#include "support/parallel.hpp"

namespace matmux {
namespace {

constexpr std::int64_t kMostRows = std::int64_t{1} << 18;

thread_local Rehearsal* current = nullptr;

template <class Call>
void add_once(std::vector<Call>& calls, const Call& call) {
  if (!std::ranges::contains(calls, call)) calls.push_back(call);
}

/// From 2 on, the numbers of rows that stand for all up to `most_rows`, and the larger powers of two.
std::vector<std::int64_t> completed(std::vector<std::int64_t> counts, std::int64_t most_rows) {
  for (auto rows = 2 * std::int64_t(std::bit_floor(std::uint64_t(most_rows))); rows <= kMostRows; rows *= 2)
    counts.push_back(rows);
  std::erase_if(counts, [](std::int64_t rows) { return rows < 2; });
  return counts;
}

std::vector<std::int64_t> sizes_for(const Problem& largest, const TuningTable& table) {
  return completed(ends_of_runs(largest, table), largest.m);
}

/// A sorted layer's products have a row for each pair. The few tokens that may go unsorted are all tried.
std::vector<std::int64_t> sizes_for(const MoeProblem& largest, const TuningTable& table) {
  const std::int64_t tokens = largest.gate_up.m, top_k = std::max<std::int64_t>(largest.top_k, 1);
  std::set<std::int64_t> counts;
  for (std::int64_t count = 1; count <= std::min(tokens, kMostExactRows); ++count) counts.insert(count);
  for (const Problem& dense : {largest.gate_up, largest.down}) {
    Problem sorted = dense.grouped(Grouping::sorted, largest.experts);
    sorted.m *= top_k;
    for (const std::int64_t pairs : ends_of_runs(sorted, table)) counts.insert(pairs / top_k);
  }
  return completed({std::from_range, counts}, tokens);
}

using Choice = std::vector<std::pair<Config, KernelSpec>>;

Choice choice_for(const Problem& problem, const Context& context) {
  const Plan planned = plan(problem, context.device(), context.tuning());
  return {{planned.config, planned.spec}};
}

Choice choice_for(const MoeProblem& problem, const Context& context) {
  const MoePlan planned = plan(problem, context.device(), context.tuning());
  return {{planned.gate_up.plan.config, planned.gate_up.plan.spec},
          {planned.down.plan.config, planned.down.plan.spec}};
}

/// Adds `call_on(rows)` for the first of each run of sizes that get the same kernels.
template <class Call, class CallOn>
void add_each_choice(std::vector<Call>& calls, const CallOn& call_on, std::int64_t most_rows,
                     const Context& context) {
  const std::vector<std::int64_t> sizes = sizes_for(call_on(most_rows), context.tuning());
  std::vector<Choice> choices(sizes.size());
  parallel_set_up(std::ssize(sizes),
                  [&](std::int64_t i) { choices[i] = choice_for(call_on(sizes[i]), context); });
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    if (i == 0 || choices[i] != choices[i - 1]) calls.push_back(call_on(sizes[i]));
  }
}

}  // namespace

Rehearsal::Rehearsal() : outer_(std::exchange(current, this)) {}

Rehearsal::~Rehearsal() { current = outer_; }

bool Rehearsal::note(const Problem& problem) {
  // A call with lambdas brings its kernels with it.
  if (current != nullptr && !problem.hooks.are_compiled) add_once(current->products_, problem);
  return current != nullptr;
}

bool Rehearsal::note(const MoeProblem& problem) {
  if (current != nullptr) add_once(current->layers_, problem);
  return current != nullptr;
}

std::size_t Rehearsal::prepare(const Context& context, std::int64_t sample_rows, std::int64_t most_rows,
                               const Progress& progress) const {
  if (sample_rows < 2 || most_rows < 1 || most_rows > kMostRows) {
    fail(ErrorKind::argument,
         "prepare: the sample needs at least 2 rows, and the most rows must be from 1 to {}, but they are {} "
         "and {}",
         kMostRows, sample_rows, most_rows);
  }
  std::vector<Problem> products = products_;
  std::vector<MoeProblem> layers = layers_;
  for (const Problem& sample : products_) {
    const auto with_rows = [&](std::int64_t rows) {
      Problem problem = sample;
      problem.m = rows;
      return problem;
    };
    if (sample.m == sample_rows && sample.n > 0) add_each_choice(products, with_rows, most_rows, context);
  }
  for (const MoeProblem& sample : layers_) {
    if (sample.gate_up.m == sample_rows)
      add_each_choice(
          layers, [&](std::int64_t tokens) { return sample.with_tokens(tokens); }, most_rows, context);
  }

  // The layers' products are compiled beside the others, so that no core waits between the two.
  for (const MoeProblem& layer : layers) {
    const MoePlan planned = plan(layer, context.device(), context.tuning());
    products.insert(products.end(), {planned.gate_up.problem, planned.down.problem});
  }
  context.prepare(products, progress);
  matmux::prepare(layers, context);
  return products_.size() + layers_.size();
}

}  // namespace matmux
