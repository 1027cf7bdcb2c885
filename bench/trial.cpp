#include "bench/trial.hpp"

#include <algorithm>
#include <cstring>
#include <random>

#include "support/parallel.hpp"

namespace matmux::bench {
namespace {

constexpr std::int64_t kGuardBytes = 4096;

// Powers of two keep integer sums exact.
float scale_a_for(Values values) { return values == Values::small_integers ? 2 : 0.37F; }
float scale_b_for(Values values) { return values == Values::small_integers ? -0.25F : 1.9F; }

}  // namespace

Mirrored::Mirrored(const Context& context, DType type, std::int64_t rows, std::int64_t cols,
                   const Placement& placement, std::int64_t guard_bytes)
    : context_(context) {
  const std::int64_t size = size_of(type);
  const std::int64_t lines = placement.transposed ? cols : rows;
  const std::int64_t length = placement.transposed ? rows : cols;
  const std::int64_t pitch =
      round_up(length * placement.step, placement.packed ? 1 : 16 / size) + placement.padding;
  const View by_lines{nullptr, type, lines, length, placement.reversed ? -pitch : pitch, placement.step};
  shape_ = placement.transposed ? by_lines.transposed() : by_lines;
  const std::int64_t lines_before = placement.reversed && lines > 0 ? lines - 1 : 0;
  origin_ = guard_bytes + (placement.offset + lines_before * pitch) * size;
  bytes_.resize(2 * guard_bytes + (placement.offset + lines * pitch) * size);
  buffer_ = context_.allocate(bytes_.size());
  poison();
}

View Mirrored::at(void* allocation) const {
  View placed = shape_;
  placed.data = static_cast<unsigned char*>(allocation) + origin_;
  return placed;
}

void Mirrored::fill(const std::function<float(std::int64_t, std::int64_t)>& value) {
  std::vector<float> values(shape_.rows * shape_.cols);
  for (std::int64_t i = 0; i < std::ssize(values); ++i) values[i] = value(i / shape_.cols, i % shape_.cols);
  convert(host(), view(values.data(), shape_.rows, shape_.cols));
  context_.upload(buffer_.get(), bytes_.data(), bytes_.size());
}

void Mirrored::poison() {
  std::fill(bytes_.begin(), bytes_.end(), kPoison);
  context_.upload(buffer_.get(), bytes_.data(), bytes_.size());
}

void Mirrored::download() {
  context_.synchronize();
  context_.download(bytes_.data(), buffer_.get(), bytes_.size());
}

bool Mirrored::surroundings_intact() const {
  std::vector<unsigned char> rest = bytes_;
  const View elements = at(rest.data());
  for (std::int64_t row = 0; row < elements.rows; ++row) {
    for (std::int64_t col = 0; col < elements.cols; ++col) {
      std::memset(elements.address(row, col), kPoison, size_of(elements.type));
    }
  }
  return std::all_of(rest.begin(), rest.end(), [](unsigned char byte) { return byte == kPoison; });
}

Trial::Trial(const Context& context, const Case& spec)
    : context_(context),
      values_(spec.values),
      a_(context, spec.a_type, spec.m, spec.k, spec.a),
      b_(context, spec.b_type, spec.k, spec.n, spec.b),
      c_(context, spec.c_type, spec.m, spec.n, spec.c, kGuardBytes),
      scale_b_(context, DType::f32, 1, 1),
      expected_(spec.m * spec.n) {
  std::mt19937 random(spec.seed);
  std::normal_distribution<float> normal;
  std::uniform_int_distribution<int> integer(-3, 3);
  const auto draw = [&](std::int64_t, std::int64_t) {
    return values_ == Values::normal ? normal(random) : static_cast<float>(integer(random));
  };
  a_.fill(draw);
  b_.fill(draw);
  scale_b_.fill([&](std::int64_t, std::int64_t) { return scale_b_for(values_); });

  std::vector<std::vector<double>> rows(spec.m);
  for (std::int64_t row = 0; row < spec.m; ++row) rows[row] = row_of(a_.host(), row);
  const double scale = double{scale_a_for(values_)} * scale_b_for(values_);
  parallel_for(spec.n, [&](std::int64_t col) {
    const std::vector<double> column = row_of(b_.host().transposed(), col);
    for (std::int64_t row = 0; row < spec.m; ++row)
      expected_[row * spec.n + col] = dot(rows[row], column, scale);
  });
}

Problem Trial::problem(const Options& options) const {
  return Problem::of(c_.device(), a_.device(), b_.device(), options);
}

void Trial::enqueue(Options options) const {
  options.scale_a = scale_a_for(values_);
  options.scale_b = scale_b_.device();
  matmul(c_.device(), a_.device(), b_.device(), context_, options);
}

std::optional<std::string> Trial::judge(const Options& options) {
  c_.download();
  const View c = c_.host();
  const Family family = plan(problem(options), context_.device(), context_.tuning()).config.family;
  const Tolerance tolerance =
      values_ == Values::small_integers
          ? Tolerance::exact(c.type)
          : Tolerance::rounding(c.type, a_.device().cols, backend_of(family) == "sm90");
  std::vector<std::optional<std::string>> faults(c.rows);
  parallel_for(c.rows, [&](std::int64_t row) {
    for (std::int64_t col = 0; col < c.cols && !faults[row]; ++col) {
      faults[row] = tolerance.judge(element(c, row, col), expected_[row * c.cols + col], row, col);
    }
  });
  if (!c_.surroundings_intact()) faults.emplace_back("bytes outside c were written");
  c_.poison();
  const auto first =
      std::find_if(faults.begin(), faults.end(), [](const auto& fault) { return fault.has_value(); });
  return first == faults.end() ? std::nullopt : *first;
}

}  // namespace matmux::bench
