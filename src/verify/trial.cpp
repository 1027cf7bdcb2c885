#include "verify/trial.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include "support/parallel.hpp"
#include "verify/random_codes.hpp"

namespace matmux::verify {
namespace {

constexpr std::int64_t kGuardBytes = 4096;
constexpr float kIntegerSpread = 48;  // of normal INT8 values

}  // namespace

MirroredMatrix draw_matrix(const Context& context, DType type, std::int64_t rows, std::int64_t cols,
                           Values values, std::mt19937& random, const Placement& placement,
                           std::int64_t guard_bytes) {
  std::normal_distribution<float> normal(0, type == DType::i8 ? kIntegerSpread : 1);
  std::uniform_int_distribution<int> integer(-3, 3);
  MirroredMatrix drawn(context, type, rows, cols, placement, guard_bytes);
  drawn.fill([&](std::int64_t, std::int64_t) {
    return values == Values::normal ? normal(random) : static_cast<float>(integer(random));
  });
  return drawn;
}

float draw_scale_near(float size, Values values, std::mt19937& random) {
  const float exponent = std::uniform_real_distribution<float>(-1.5, 1.5)(random);
  return size * std::exp2(values == Values::normal ? exponent : std::round(exponent));
}

Tolerance tolerance_for(const Case& spec, const Problem& problem, const Device& device) {
  const bool is_exact = spec.values == Values::small_integers &&
                        (spec.activation == Activation::none || spec.activation == Activation::relu);
  const bool is_hopper =
      device.architecture == 90 && !(problem.config && backend_of(problem.config->family) != "sm90");
  return is_exact ? Tolerance::exact(spec.c_type)
                  : Tolerance::rounding(problem, is_hopper, device.platform == Platform::metal);
}

Trial::Trial(const Context& context, const Case& spec)
    : context_(context),
      spec_(spec),
      random_(spec.seed),
      a_(draw(spec.a_type, spec.m, spec.k, spec.a)),
      b_(spec.packing.is_packed()
             ? MirroredMatrix(context, spec.packing.format == Format::lossless ? DType::bf16 : DType::f32,
                              spec.k, spec.n, {.transposed = true})
             : draw(spec.b_type, spec.k, spec.n, spec.b)),
      c_(context, spec.c_type, spec.m, is_gated(spec.activation) ? spec.n / 2 : spec.n, spec.c, kGuardBytes) {
  if (spec.packing.is_packed()) draw_packed();
  // Sums of a few units, where the activations curve.
  const float unit = spec.b_type == DType::i8 && spec.values == Values::normal ? 1 / 64.0F : 0.25F;
  const std::int64_t k_blocks = ceil_div(spec.k, kScaleBlock);
  const bool by_block = spec.scale_b == Scaling::block;
  scale_a_ = draw_scale(spec.scale_a, spec.m, spec.scale_a == Scaling::block ? k_blocks : 1, unit);
  scale_b_ = draw_scale(packed_ ? Scaling::none : spec.scale_b, by_block ? k_blocks : 1,
                        by_block ? ceil_div(spec.n, kScaleBlock) : spec.n, -unit);
  out_scale_ = draw_scale(spec.out_scale, 1, 1, 2);
  if (spec.bias) bias_ = draw(*spec.bias, 1, spec.n, spec.extras);
  if (spec.residual) residual_ = draw(*spec.residual, spec.m, c_.host().cols, spec.c, kGuardBytes);
  work_out_answer();
  reset_c();
}

MirroredMatrix Trial::draw(DType type, std::int64_t rows, std::int64_t cols, const Placement& placement,
                           std::int64_t guard_bytes) {
  return draw_matrix(context_, type, rows, cols, spec_.values, random_, placement, guard_bytes);
}

void Trial::draw_packed() {
  const bool is_exact = spec_.values == Values::small_integers;
  if (spec_.packing.format != Format::lossless) {
    RandomCodes codes(context_, spec_.packing, spec_.group, spec_.n, spec_.k, is_exact, random_);
    b_.fill([&](std::int64_t k, std::int64_t n) { return codes.value(n, k); });
    packed_ = codes.pack(context_);
    return;
  }
  // Zeros are exceptions. They are scattered, and one unit has too many for its header.
  std::normal_distribution<float> normal;
  b_.fill([&](std::int64_t k, std::int64_t n) {
    if (random_() % 4000 == 0 || (k == 70 && n % 2 == 0 && n < 16)) return 0.0F;
    return is_exact ? float(1 + random_() % 3) * (random_() % 2 == 0 ? 1.0F : -1.0F) : normal(random_);
  });
  packed_ = pack(b_.device().transposed(), Format::lossless, context_);
}

Trial::DrawnScale Trial::draw_scale(Scaling form, std::int64_t rows, std::int64_t cols, float size) {
  const auto any = [&](std::int64_t = 0, std::int64_t = 0) {
    return draw_scale_near(size, spec_.values, random_);
  };
  DrawnScale scale{form, form == Scaling::number ? any() : 1, std::nullopt};
  if (form == Scaling::none || form == Scaling::number) return scale;
  const bool is_one = form == Scaling::tensor;
  scale.stored.emplace(context_, DType::f32, is_one ? 1 : rows, is_one ? 1 : cols, spec_.extras).fill(any);
  return scale;
}

double Trial::DrawnScale::at(std::int64_t row, std::int64_t col) {
  if (!stored) return number;
  const View host = stored->host();
  return element(host, host.rows > 1 ? row : 0, host.cols > 1 ? col : 0);
}

void Trial::work_out_answer() {
  std::vector<std::vector<double>> rows(spec_.m);
  for (std::int64_t m = 0; m < spec_.m; ++m) {
    rows[m] = row_of(a_.host(), m);
    for (std::int64_t k = 0; k < spec_.k; ++k) rows[m][k] *= scale_a_.at(m, k / kScaleBlock);
  }
  const auto linear = [&](std::int64_t n) {
    std::vector<double> column = row_of(b_.host().transposed(), n);
    for (std::int64_t k = 0; k < spec_.k; ++k)
      column[k] *= scale_b_.at(k / kScaleBlock, scale_b_.form == Scaling::block ? n / kScaleBlock : n);
    std::vector<Expected> values(spec_.m);
    for (std::int64_t m = 0; m < spec_.m; ++m)
      values[m] = dot(rows[m], column).plus(bias_ ? element(bias_->host(), 0, n) : 0);
    return values;
  };

  const std::int64_t cols = c_.host().cols;
  expected_.resize(spec_.m * cols);
  parallel_for(cols, [&](std::int64_t n) {
    std::map<std::int64_t, std::vector<Expected>> columns;
    for (std::int64_t m = 0; m < spec_.m; ++m) {
      const auto in_row = [&](std::int64_t of_b) {
        if (!columns.contains(of_b)) columns[of_b] = linear(of_b);
        return columns[of_b][m];
      };
      const double residual = residual_ ? element(residual_->host(), m, n) : 0;
      expected_[m * cols + n] = activated(spec_, n, in_row).plus(residual).times(out_scale_.at(0, 0));
    }
  });
}

void Trial::reset_c() {
  c_.poison();
  if (spec_.residual_is_c)
    context_.upload(c_.device_allocation(), residual_->bytes().data(), residual_->bytes().size());
}

std::vector<MirroredMatrix*> Trial::extras() {
  std::vector<MirroredMatrix*> present;
  for (std::optional<MirroredMatrix>* extra :
       {&scale_a_.stored, &scale_b_.stored, &out_scale_.stored, &bias_, &residual_}) {
    if (*extra) present.push_back(&**extra);
  }
  return present;
}

Options Trial::complete(Options options) const {
  options.scale_a = scale_a_.argument();
  options.scale_b = scale_b_.argument();
  options.out_scale = out_scale_.argument();
  if (bias_) options.bias = bias_->device();
  if (residual_) options.residual = spec_.residual_is_c ? c_.device() : residual_->device();
  options.activation = spec_.activation;
  options.limit = spec_.limit;
  options.interleaved = spec_.interleaved;
  options.fast_accum = spec_.fast_accum;
  options.tf32 = spec_.tf32;
  return options;
}

Problem Trial::problem(const Options& options) const {
  return Problem::of(c_.device(), a_.device(), b_on_device(), complete(options));
}

void Trial::enqueue(const Options& options) const {
  matmul(c_.device(), a_.device(), b_on_device(), context_, complete(options));
}

void Trial::expect_mapped(const std::function<Expected(std::int64_t, std::int64_t, const Expected&)>& map) {
  const std::int64_t cols = c_.host().cols;
  for (std::int64_t i = 0; i < std::ssize(expected_); ++i)
    expected_[i] = map(i / cols, i % cols, expected_[i]);
}

std::optional<std::string> Trial::judge(const Options& options) {
  c_.download();
  const View c = c_.host();
  const Tolerance tolerance = tolerance_for(spec_, problem(options), context_.device());
  std::vector<std::optional<std::string>> faults(c.rows);
  parallel_for(c.rows, [&](std::int64_t row) {
    for (std::int64_t col = 0; col < c.cols && !faults[row]; ++col) {
      faults[row] = tolerance.judge(element(c, row, col), expected_[row * c.cols + col], row, col);
    }
  });
  if (!c_.surroundings_intact()) faults.emplace_back("bytes outside c were written");
  reset_c();
  const auto first =
      std::find_if(faults.begin(), faults.end(), [](const auto& fault) { return fault.has_value(); });
  return first == faults.end() ? std::nullopt : *first;
}

}  // namespace matmux::verify
