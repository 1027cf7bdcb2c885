#include "timing/workload.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "plan/packing.hpp"
#include "support/fail.hpp"
#include "support/parallel.hpp"

namespace matmux::timing {
namespace {

using verify::dot;
using verify::kPoison;
using verify::row_of;
using verify::Tolerance;

constexpr std::int64_t kRotatedBytes = 320'000'000;
constexpr std::int64_t kMostCopies = 512;
constexpr std::int64_t kLargestOperand = std::int64_t{1} << 36;
constexpr std::int64_t kOperandAlignment = 1024;
constexpr double kShortestReplayUs = 500;
constexpr float kBias = 0.25F;
constexpr float kResidual = -1.5F;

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

Workload::Workload(OperandPool& pool, const Problem& problem) : pool_(pool), problem_(problem) {
  const auto [m, n, k] = std::tuple(problem.m, problem.n, problem.k);
  if (std::min({m, n, k}) < 1 || std::max({m * k, n * k, m * n}) > kLargestOperand) {
    fail(ErrorKind::argument, "each matrix to be timed must have from 1 to 2^36 elements, but {}",
         describe(problem));
  }
  weight_pitch_ = round_up(n * k, kOperandAlignment);
  const auto weight_bytes = static_cast<std::int64_t>(double(weight_pitch_) * bytes_per_element(problem.b));
  copies_ = std::min(ceil_div(kRotatedBytes, weight_bytes), kMostCopies);
  const bool is_narrow = problem.mainloop().decodes_b();
  a_offset_ = (is_narrow ? 1 : 2 * copies_) * weight_pitch_;
  pool.reserve(a_offset_ + m * k);
  if (is_narrow) make_narrow_weights();
  c_ = context().allocate(m * problem.c_cols() * size_of(problem.ops.out));
  steps_ = make_steps();

  sample_rows_ = sample(m, 8);
  sample_cols_ =
      sample(problem.c_cols(),
             problem.b.layout == Layout::k_major || problem.b.layout == Layout::k_major_unaligned ? 64 : 8);
  const Operands first = operands(Side::ours, 0);
  const EpilogueOps& ops = problem.ops;
  Buffer values;
  ConstView lines = first.b.transposed();
  if (lines.is_packed()) {
    const DType type = problem.b.packing.format == Format::lossless ? DType::bf16 : DType::f32;
    values = context().allocate(n * k * size_of(type));
    unpack({values.get(), type, n, k}, lines, context());
    lines = {values.get(), type, n, k};
  }
  const double scale = double{kScaleA} * (first.b.is_packed() ? 1 : kScaleB);
  std::vector<std::vector<double>> gates, ups;
  for (const std::int64_t col : sample_cols_) {
    interrupt();
    gates.push_back(fetch_row(lines, col));
    ups.push_back(problem.is_gated() ? fetch_row(lines, problem.c_cols() + col) : gates.back());
  }
  for (const std::int64_t row : sample_rows_) {
    const std::vector<double> a = fetch_row(first.a, row);
    const auto linear = [&](const std::vector<double>& column) {
      return dot(a, column).times(ops.out == DType::i32 ? 1 : scale).plus(ops.has_bias ? kBias : 0);
    };
    for (std::size_t i = 0; i < gates.size(); ++i) {
      expected_.push_back(
          linear(gates[i]).activated(ops.activation, linear(ups[i])).plus(ops.has_residual ? kResidual : 0));
    }
  }
}

void Workload::make_narrow_weights() {
  const Problem& p = problem_;
  const Packing& packing = p.b.packing;
  PackedWeight one;
  if (packing.is_packed()) {
    OperandPool wide(context(), packing.format == Format::int4 ? packing.scale_type : DType::bf16);
    const bool is_in_pool = wide.type() == pool_.type();
    if (!is_in_pool) wide.reserve(p.n * p.k);
    one = pack((is_in_pool ? pool_ : wide).cut(0, p.n, p.k), packing.format, context(),
               {.group = packing.format == Format::int4 ? std::optional<std::int64_t>(packing.scale_depth)
                                                        : std::nullopt});
  } else {
    const bool is_k_by_n = p.b.layout == Layout::mn_major || p.b.layout == Layout::strided;
    OperandPool bytes(context(), p.b.type);
    bytes.reserve(p.n * p.k);
    one = {context().allocate(p.n * p.k), std::size_t(p.n * p.k),
           bytes.cut(0, is_k_by_n ? p.k : p.n, is_k_by_n ? p.n : p.k)};
    context().upload(one.memory.get(), one.view.data, one.bytes);
  }
  narrow_pitch_ = round_up(static_cast<std::int64_t>(one.bytes), kOperandAlignment);
  narrow_ = {context().allocate(2 * copies_ * narrow_pitch_), one.bytes, one.view};
  narrow_.view.data = narrow_.memory.get();
  for (std::int64_t copy = 0; copy < 2 * copies_; ++copy)
    context().upload(static_cast<std::byte*>(narrow_.memory.get()) + copy * narrow_pitch_, one.memory.get(),
                     one.bytes);
}

Options Workload::make_steps() {
  const auto constant = [&](DType type, std::int64_t rows, std::int64_t cols, float value) {
    std::vector<std::byte> bytes(rows * cols * size_of(type));
    convert({bytes.data(), type, rows, cols}, {&value, DType::f32, rows, cols, 0, 0});
    context().upload(extras_.emplace_back(context().allocate(bytes.size())).get(), bytes.data(),
                     bytes.size());
    return ConstView{extras_.back().get(), type, rows, cols};
  };
  const Problem& p = problem_;
  const EpilogueOps& ops = p.ops;
  Options options{.activation = ops.activation, .fast_accum = p.fast_accum, .tf32 = p.tf32};
  if (ops.out == DType::i32) return options;
  const std::int64_t blocks = p.block_scaled() ? ceil_div(p.k, kScaleBlock) : 1;
  // Group scales are contiguous along M, as every kernel for Hopper prefers.
  options.scale_a =
      p.block_scaled()
          ? constant(DType::f32, blocks, round_up(p.m, 4), kScaleA).transposed().block(0, 0, p.m, blocks)
          : constant(DType::f32, ops.token_scale ? p.m : 1, 1, kScaleA);
  if (!p.b.packing.is_packed())
    options.scale_b = constant(DType::f32, blocks,
                               p.block_scaled()    ? ceil_div(p.n, kScaleBlock)
                               : ops.channel_scale ? p.n
                                                   : 1,
                               kScaleB);
  if (ops.has_bias) options.bias = constant(ops.bias, 1, p.n, kBias);
  if (ops.has_residual) options.residual = constant(ops.residual, p.m, p.c_cols(), kResidual);
  return options;
}

Operands Workload::operands(Side side, std::int64_t copy) const {
  const Problem& p = problem_;
  const std::int64_t index = (side == Side::peer ? copies_ : 0) + copy % copies_;
  const bool is_k_by_n = p.b.layout == Layout::mn_major || p.b.layout == Layout::strided;
  ConstView b = narrow_.view;
  if (narrow_.memory) {
    b.data = static_cast<const std::byte*>(b.data) + index * narrow_pitch_;
  } else {
    b = pool_.cut(index * weight_pitch_, is_k_by_n ? p.k : p.n, is_k_by_n ? p.n : p.k);
  }
  return {.c = {c_.get(), p.ops.out, p.m, p.c_cols()},
          .a = pool_.cut(a_offset_, p.m, p.k),
          .b = is_k_by_n ? b : b.transposed(),
          .ops = steps_};
}

Problem Workload::packed_problem() const {
  Operands first = operands(Side::ours, 0);
  first.ops.split_k = problem_.split_k;
  first.ops.config = problem_.config;
  return Problem::of(first.c, first.a, first.b, first.ops);
}

std::vector<double> Workload::fetch_row(const ConstView& on_device, std::int64_t row) const {
  std::vector<std::byte> bytes(((on_device.cols - 1) * on_device.col_stride + 1) * size_of(on_device.type));
  context().download(bytes.data(), on_device.address(row, 0), bytes.size());
  return row_of({bytes.data(), on_device.type, 1, on_device.cols, 0, on_device.col_stride}, 0);
}

std::optional<std::string> Workload::check(const Product& product) const {
  const Operands first = operands(Side::ours, 0);
  const std::vector<unsigned char> poison(first.c.cols * size_of(first.c.type), kPoison);
  for (const std::int64_t row : sample_rows_)
    context().upload(first.c.address(row, 0), poison.data(), poison.size());
  interrupt();
  product(first, nullptr);

  const Tolerance tolerance = Tolerance::rounding(problem_, context().device().platform == Platform::cuda);
  auto expected = expected_.begin();
  for (const std::int64_t row : sample_rows_) {
    const std::vector<double> found = fetch_row(first.c, row);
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
  // A replay must be long enough for its ends, where nothing overlaps, not to count.
  const double call_us = plan(problem_, context().device()).estimated_us;
  const auto laps =
      static_cast<std::int64_t>(std::ceil(kShortestReplayUs / (std::max(call_us, 1.0) * double(copies_))));
  const std::int64_t calls = laps * copies_;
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
  std::iota(order.begin(), order.end(), 0);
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
