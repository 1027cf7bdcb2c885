#include "timing/workload.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <numeric>
#include <random>

#include "plan/groups.hpp"
#include "plan/packing.hpp"
#include "support/fail.hpp"
#include "support/parallel.hpp"

namespace matmux::timing {
namespace {

using verify::dot;
using verify::kPoison;
using verify::Tolerance;

std::vector<std::int64_t> sample(std::int64_t extent, std::int64_t count) {
  std::mt19937_64 random(extent);
  std::vector<std::int64_t> chosen{0, extent - 1};
  while (std::ssize(chosen) < count) chosen.push_back(static_cast<std::int64_t>(random() % extent));
  std::sort(chosen.begin(), chosen.end());
  chosen.erase(std::unique(chosen.begin(), chosen.end()), chosen.end());
  return chosen;
}

/// Draws from a table of 65536 normal values, since a fresh one for each element would take seconds.
template <class T>
void fill_normal(T* values, std::int64_t count, std::int64_t seed) {
  static const std::vector<T> table = [] {
    std::mt19937 random(1);
    std::normal_distribution<float> normal;
    std::vector<T> drawn(1 << 16);
    for (T& value : drawn) value = from_float<T>(normal(random) * (std::is_same_v<T, Int8> ? 32 : 1));
    return drawn;
  }();
  constexpr std::int64_t chunk = 1 << 18;
  parallel_for(ceil_div(count, chunk), [&](std::int64_t index) {
    std::mt19937_64 random(seed + index * chunk);
    std::uint64_t bits = 0;
    for (std::int64_t i = index * chunk; i < std::min(count, (index + 1) * chunk); ++i) {
      bits = i % 4 == 0 ? random() : bits >> 16;
      values[i] = table[bits & 0xffff];
    }
  });
}

}  // namespace

Product our_product(const Context& context, const Options& options) {
  return [context, options](const Operands& operands, Stream stream) {
    Options call = operands.ops;
    call.split_k = options.split_k;
    call.pdl = options.pdl;
    call.constant_b = options.constant_b;
    call.epilogue = options.epilogue;
    call.config = options.config;
    call.stream = stream;
    matmul(operands.c, operands.a, operands.b, context, call);
  };
}

void OperandPool::reserve(std::int64_t elements) {
  if (elements <= elements_) return;
  buffer_.reset();
  elements_ = 0;
  elements += elements / 4;  // a sweep's next problem is usually a little larger
  buffer_ = context_.allocate(elements * size_of(type_));
  with_element_type(type_, [&](auto zero) {
    std::vector<decltype(zero)> staged(std::min<std::int64_t>(elements, 1 << 25));
    for (std::int64_t first = 0; first < elements; first += std::ssize(staged)) {
      const std::int64_t count = std::min<std::int64_t>(std::ssize(staged), elements - first);
      interrupt();
      fill_normal(staged.data(), count, first);
      context_.upload(cut(first, 1, count).data, staged.data(), count * sizeof zero);
    }
  });
  elements_ = elements;
}

View OperandPool::cut(std::int64_t first, std::int64_t rows, std::int64_t cols) const {
  return {static_cast<std::byte*>(buffer_.get()) + first * size_of(type_), type_, rows, cols};
}

std::int64_t calls_in_a_replay(double call_us, std::int64_t calls_in_a_lap) {
  constexpr double shortest_us = 500;
  return calls_in_a_lap * static_cast<std::int64_t>(
                              std::ceil(shortest_us / (std::max(call_us, 1.0) * double(calls_in_a_lap))));
}

void require_timeable(const Problem& p) {
  const double rows = double(p.batch) * double(p.m);
  if (is_empty(p) || p.k < 1 ||
      std::max({rows * double(p.k), rows * double(p.n), double(p.groups) * double(p.n * p.k)}) > 0x1p36)
    fail(ErrorKind::argument, "each operand to be timed must have from 1 to 2^36 elements, but {}",
         describe(p));
}

ConstView Constants::make(DType type, std::int64_t rows, std::int64_t cols, float value) {
  std::vector<std::byte> bytes(rows * cols * size_of(type));
  convert({bytes.data(), type, rows, cols}, {&value, DType::f32, rows, cols, 0, 0});
  context_.upload(memory_.emplace_back(context_.allocate(bytes.size())).get(), bytes.data(), bytes.size());
  return {memory_.back().get(), type, rows, cols};
}

Workload::Workload(OperandPool& pool, const Problem& p)
    : pool_(pool), problem_(p), constants_(pool.context()) {
  require_timeable(p);
  if (p.grouping > Grouping::offsets)
    fail(ErrorKind::argument, "a routed layer's products are timed with their layer, but this is {}",
         describe(p));
  weight_pitch_ = round_up(p.n * p.k, kOperandAlignment);
  const double weight_bytes = double(weight_pitch_) * bytes_per_element(p.b);
  const bool is_dense = p.grouping == Grouping::none;
  copies_ = rotation_for(double(p.groups) * weight_bytes);
  // A few rows reach only some of the groups, and other rows then reach others.
  calls_in_a_lap_ =
      p.grouping == Grouping::offsets ? rotation_for(likely_matrices(p) * weight_bytes) : copies_;
  const bool is_in_pool = is_dense && !p.b.packing.is_packed() && p.b.type == p.a.type;
  a_offset_ =
      is_in_pool ? 2 * copies_ * weight_pitch_ : std::min(p.groups, Weights::kDistinct) * weight_pitch_;
  pool.reserve(a_offset_ + p.batch * p.m * p.k);
  if (!is_in_pool) weights_.emplace(pool, p, p.groups, (is_dense ? 2 : 1) * copies_);
  if (lists_tiles(p.grouping)) draw_sizes(calls_in_a_lap_);
  c_ = context().allocate(p.batch * p.m * p.c_cols() * size_of(p.ops.out));
  steps_ = make_steps();
  work_out_samples();
}

void Workload::draw_sizes(std::int64_t sets) {
  const Problem& p = problem_;
  std::mt19937_64 random(1);
  while (std::ssize(sizes_) < sets) {
    std::vector<std::int64_t> sizes(p.groups);
    if (p.grouping == Grouping::counts) {
      std::ranges::generate(sizes, [&] { return random() % (p.m + 1); });
      sizes.front() = p.m;
    } else {
      for (std::int64_t row = 0; row < p.m; ++row) ++sizes[random() % p.groups];
      std::partial_sum(sizes.begin(), sizes.end(), sizes.begin());
    }
    sizes_.emplace_back(context(), 1, p.groups, false).assign(sizes);
  }
}

/// In the first call. `row` counts through all of c's matrices, and one that does not exist gives -1.
std::int64_t Workload::group_of(std::int64_t row) const {
  const Problem& p = problem_;
  if (p.grouping == Grouping::counts && row % p.m >= sizes_[0].at(0, row / p.m)) return -1;
  std::int64_t group = row / p.m;
  while (p.grouping == Grouping::offsets && row >= sizes_[0].at(0, group)) ++group;
  return group;
}

void Workload::work_out_samples() {
  const Problem& p = problem_;
  sample_rows_ = sample(p.batch * p.m, 8);
  std::erase_if(sample_rows_, [&](std::int64_t row) { return group_of(row) < 0; });
  sample_cols_ = sample(p.c_cols(), is_k_by_n(p) ? 8 : 64);
  std::vector<std::int64_t> lines;  // of b, which the sampled columns need
  for (const std::int64_t col : sample_cols_) {
    lines.push_back(p.ops.interleaved ? 2 * col : col);
    if (p.is_gated()) lines.push_back(p.ops.interleaved ? 2 * col + 1 : p.c_cols() + col);
  }

  const ConstView b = operands(Side::ours, 0).b;
  const double scale = p.ops.out == DType::i32 ? 1 : double{kScaleA} * (b.is_packed() ? 1 : kScaleB);
  const verify::Case form{.m = p.m,
                          .n = p.n,
                          .k = p.k,
                          .activation = p.ops.activation,
                          .limit = steps_.limit,
                          .interleaved = p.ops.interleaved};
  std::map<std::int64_t, std::vector<std::vector<double>>> by_matrix;
  for (const std::int64_t row : sample_rows_) {
    const std::int64_t matrix = group_of(row) % Weights::kDistinct;
    auto& columns = by_matrix[matrix];
    if (weights_ && columns.empty()) columns = weights_->columns(matrix, lines);
    while (columns.size() < lines.size()) {
      interrupt();
      columns.push_back(fetch_row(context(), b.transposed(), lines[columns.size()]));
    }
    const std::vector<double> a = fetch_row(context(), pool_.cut(a_offset_, p.batch * p.m, p.k), row);
    const auto linear = [&](std::int64_t n) {
      return dot(a, columns[std::ranges::find(lines, n) - lines.begin()])
          .times(scale)
          .plus(p.ops.has_bias ? kBias : 0);
    };
    for (const std::int64_t col : sample_cols_)
      expected_.push_back(verify::activated(form, col, linear).plus(p.ops.has_residual ? kResidual : 0));
  }
}

Options Workload::make_steps() {
  const Problem& p = problem_;
  const EpilogueOps& ops = p.ops;
  Options options{.activation = ops.activation,
                  .limit = ops.has_limit ? std::optional(kLimit) : std::nullopt,
                  .interleaved = ops.interleaved,
                  .fast_accum = p.fast_accum,
                  .tf32 = p.tf32,
                  .batch_invariant = p.batch_invariant};
  if (ops.out == DType::i32) return options;
  const std::int64_t blocks = ceil_div(p.k, kScaleBlock);
  // Group scales are contiguous along M, as every kernel for Hopper prefers.
  options.scale_a = p.a.block_scaled ? constants_.make(DType::f32, blocks, round_up(p.m, 4), kScaleA)
                                           .transposed()
                                           .block(0, 0, p.m, blocks)
                                     : constants_.make(DType::f32, ops.token_scale ? p.m : 1, 1, kScaleA);
  if (ops.token_scale) options.scale_a.tensor->batch = p.batch;
  if (!p.b.packing.is_packed()) {
    options.scale_b = p.b.block_scaled
                          ? constants_.make(DType::f32, blocks, ceil_div(p.n, kScaleBlock), kScaleB)
                          : constants_.make(DType::f32, 1, ops.channel_scale ? p.n : 1, kScaleB);
  }
  if (ops.has_bias) options.bias = constants_.make(ops.bias, 1, p.n, kBias);
  if (ops.has_residual) options.residual = constants_.make(ops.residual, p.m, p.c_cols(), kResidual);
  return options;
}

View Workload::all_of_c() const {
  return {c_.get(), problem_.ops.out, problem_.batch * problem_.m, problem_.c_cols()};
}

Operands Workload::operands(Side side, std::int64_t copy) const {
  const Problem& p = problem_;
  const std::int64_t index = (side == Side::peer ? copies_ : 0) + copy % copies_;
  const ConstView b = weights_       ? weights_->copy(index)
                      : is_k_by_n(p) ? ConstView(pool_.cut(index * weight_pitch_, p.k, p.n))
                                     : ConstView(pool_.cut(index * weight_pitch_, p.n, p.k).transposed());
  Operands all{verify::as_batch(all_of_c(), p.batch),
               verify::as_batch(pool_.cut(a_offset_, p.batch * p.m, p.k), p.batch), b, steps_};
  if (!sizes_.empty())
    (p.grouping == Grouping::counts ? all.ops.counts : all.ops.offsets) =
        sizes_[copy % std::ssize(sizes_)].device();
  return all;
}

Problem Workload::packed_problem() const {
  Operands first = operands(Side::ours, 0);
  first.ops.split_k = problem_.split_k;
  first.ops.config = problem_.config;
  return Problem::of(first.c, first.a, first.b, first.ops);
}

std::optional<std::string> Workload::check(const Product& product) const {
  const Operands first = operands(Side::ours, 0);
  const std::vector<unsigned char> poison(first.c.cols * size_of(first.c.type), kPoison);
  for (const std::int64_t row : sample_rows_)
    context().upload(all_of_c().address(row, 0), poison.data(), poison.size());
  interrupt();
  product(first, nullptr);

  const Tolerance tolerance = Tolerance::rounding(problem_, context().device().platform == Platform::cuda);
  auto expected = expected_.begin();
  for (const std::int64_t row : sample_rows_) {
    const std::vector<double> found = fetch_row(context(), all_of_c(), row);
    if (std::any_of(found.begin(), found.end(), [](double value) { return std::isnan(value); })) {
      return fmt::format("row {} of c was not written in full", row);
    }
    for (const std::int64_t col : sample_cols_) {
      if (auto fault = tolerance.judge(found[col], *expected++, row, col)) return fault;
    }
  }
  return std::nullopt;
}

RecordedCalls Workload::record(const Product& product, Side side) const {
  const std::int64_t calls =
      calls_in_a_replay(plan(problem_, context().device()).estimated_us, calls_in_a_lap_);
  const auto enqueue = [this, product, side, calls](Stream stream) {
    for (std::int64_t call = 0; call < calls; ++call) {
      interrupt();
      product(operands(side, call), stream);
    }
  };
  return {context().record(enqueue), calls};
}

std::vector<double> time_interleaved(const std::vector<RecordedCalls>& contenders, int rounds,
                                     double seconds) {
  for (const RecordedCalls& contender : contenders) contender.replay();
  std::vector<std::vector<double>> times(contenders.size());
  std::vector<std::size_t> order(contenders.size());
  std::ranges::iota(order, 0);
  std::mt19937 random(1);
  double elapsed = 0;
  for (int round = 0; round < rounds || elapsed < seconds; ++round) {
    std::shuffle(order.begin(), order.end(), random);  // so that none always follows the hottest
    for (const std::size_t index : order) {
      const double taken = contenders[index].replay();
      elapsed += taken;
      times[index].push_back(taken * 1e6 / double(contenders[index].calls));
    }
  }
  std::vector<double> medians;
  for (std::vector<double>& samples : times) {
    std::sort(samples.begin(), samples.end());
    medians.push_back(samples[samples.size() / 2]);
  }
  return medians;
}

}  // namespace matmux::timing
