#include "verify/moe_trial.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "support/parallel.hpp"

namespace matmux::verify {
namespace {

class PoisonedScratch final : public Allocator {
 public:
  explicit PoisonedScratch(Context context) : context_(std::move(context)) {}

  Buffer borrow(std::size_t bytes, Stream /*stream*/) override {
    const std::vector<unsigned char> poison(bytes, kPoison);
    context_.upload(lent_.emplace_back(context_.allocate(bytes)).get(), poison.data(), bytes);
    return lent_.back();
  }

 private:
  Context context_;
  std::vector<Buffer> lent_;
};

Case down_of(Case spec, std::int64_t middle) {
  spec.n = std::exchange(spec.k, middle);
  return spec;
}

/// Half a step of a type, as a share of the value.
double rounding_of(DType type) {
  return type == DType::bf16 ? 0x1p-8 : type == DType::f16 ? 0x1p-11 : 0x1p-18;
}

/// A sum whose magnitude is the deviation that it gets from independent errors of `noise` in a.
Expected noisy_dot(const std::vector<double>& a, const std::vector<double>& noise,
                   const std::vector<double>& b) {
  double value = 0, variance = 0;
  for (std::size_t k = 0; k < a.size(); ++k) {
    value += a[k] * b[k];
    variance += noise[k] * noise[k] * b[k] * b[k];
  }
  return {value, std::sqrt(variance), std::abs(value)};
}

}  // namespace

MoeTrial::MoeTrial(const Context& context, const MoeCase& spec)
    : context_(context),
      spec_(spec),
      random_(spec.gate_up.seed),
      middle_(spec.gate_up.n / (is_gated(spec.gate_up.activation) ? 2 : 1)),
      gate_up_(context, spec.gate_up, spec.experts, 1, random_),
      down_(context, down_of(spec.gate_up, middle_), spec.experts, 0.25F, random_),
      ids_(context, spec.gate_up.m, spec.top_k, spec.is_64_bit),
      x_(context, spec.gate_up.a_type, spec.gate_up.m, spec.gate_up.k, spec.gate_up.a),
      weights_(draw_matrix(context, spec.weight_type, spec.gate_up.m, spec.top_k, Values::normal, random_,
                           spec.gate_up.extras)),
      y_(context, spec.gate_up.c_type, spec.gate_up.m, spec.gate_up.k, spec.gate_up.c, 4096) {
  const Case& first = spec.gate_up;
  // The gates are then about 1, where the activations curve.
  std::normal_distribution<float> normal(0, 1 / std::sqrt(float(std::max<std::int64_t>(first.k, 1))));
  x_.fill([&](auto, auto) { return normal(random_); });
  if (first.residual)
    residual_ = draw_matrix(context, *first.residual, first.m, first.k, Values::normal, random_, first.c);
  reroute();
}

void MoeTrial::reroute() {
  const std::int64_t elsewhere[] = {-1, spec_.experts, spec_.is_64_bit ? std::int64_t{1} << 32 : 1 << 30};
  std::uniform_real_distribution<double> chance;
  std::vector<std::int64_t> ids(spec_.gate_up.m * spec_.top_k);
  for (std::int64_t& id : ids) {
    id = chance(random_) < spec_.absent    ? elsewhere[random_() % 3]
         : chance(random_) < spec_.crowded ? 0
                                           : std::int64_t(random_() % spec_.experts);
  }
  ids_.assign(ids);
}

MoeOptions MoeTrial::complete(MoeOptions options) const {
  options.activation = spec_.gate_up.activation;
  options.limit = spec_.gate_up.limit;
  options.interleaved = spec_.gate_up.interleaved;
  if (residual_) options.residual = residual_->device();
  return options;
}

MoeProblem MoeTrial::problem(const MoeOptions& options) const {
  return MoeProblem::of(y_.device(), x_.device(), gate_up_.on_device(), down_.on_device(), ids_.device(),
                        weights_.device(), complete(options));
}

void MoeTrial::enqueue(const MoeOptions& options, std::int64_t first,
                       std::optional<std::int64_t> tokens) const {
  Indices ids = ids_.device();
  ids.data = static_cast<const std::byte*>(ids.data) + first * ids.cols * (ids.is_64_bit ? 8 : 4);
  ids.rows = tokens.value_or(ids.rows);
  const auto part = [&](const auto& all) { return all.block(first, 0, ids.rows, all.cols); };
  MoeOptions own = complete(options);
  if (own.residual) own.residual = part(*own.residual);
  moe(part(y_.device()), part(x_.device()), gate_up_.on_device(), down_.on_device(), ids,
      part(weights_.device()), context_, own);
}

std::optional<std::string> MoeTrial::judge_token(std::int64_t token) {
  const Case& first = spec_.gate_up;
  const double rounding = rounding_of(first.a_type);
  const bool is_quantized = size_of(first.b_type) == 1 && !first.packing.is_packed();
  // What rounding, and any quantising, adds to the noise that the values already have.
  const auto add_noise = [&](const std::vector<double>& values, std::vector<double>& noise) {
    double peak = 0;
    for (const double value : values) peak = std::max(peak, std::abs(value));
    for (std::size_t i = 0; i < values.size(); ++i)
      noise[i] += 2 * rounding * std::abs(values[i]) + 0x1p-24 +
                  (is_quantized ? std::abs(values[i]) / 16 + peak / 254 : 0);
  };
  const std::vector<double> x = row_of(x_.host(), token);
  std::vector<double> x_noise(x.size()), y(x.size()), variance(x.size());
  add_noise(x, x_noise);
  for (std::int64_t slot = 0; slot < spec_.top_k; ++slot) {
    const std::int64_t expert = ids_.at(token, slot);
    if (expert < 0 || expert >= spec_.experts) continue;
    std::vector<double> middle(middle_), noise(middle_);
    for (std::int64_t i = 0; i < middle_; ++i) {
      const Expected value = activated(first, i, [&](std::int64_t n) {
        return noisy_dot(x, x_noise, gate_up_.line(expert, n)).plus(gate_up_.bias(expert, n));
      });
      middle[i] = value.value;
      noise[i] = value.magnitude + 0x1p-20 * value.terms;
    }
    add_noise(middle, noise);
    const double weight = element(weights_.host(), token, slot);
    for (std::int64_t n = 0; n < first.k; ++n) {
      const Expected term =
          noisy_dot(middle, noise, down_.line(expert, n)).plus(down_.bias(expert, n)).times(weight);
      y[n] += term.value;
      variance[n] += std::pow(term.magnitude + rounding * term.terms, 2);
    }
  }
  for (std::int64_t n = 0; n < first.k; ++n) {
    const double wanted = y[n] + (residual_ ? element(residual_->host(), token, n) : 0),
                 found = element(y_.host(), token, n);
    const double allowed =
        2.5 * std::sqrt(variance[n]) + rounding_of(first.c_type) * std::abs(wanted) + 0x1p-23;
    if (!(std::abs(found - wanted) <= allowed))
      return fmt::format("y[{},{}] is {}, but should be {} within {:.3g}", token, n, found, wanted, allowed);
  }
  return std::nullopt;
}

std::optional<std::string> MoeTrial::judge() {
  y_.download();
  std::vector<std::optional<std::string>> faults(spec_.gate_up.m);
  parallel_for(std::ssize(faults), [&](std::int64_t token) { faults[token] = judge_token(token); });
  if (!y_.surroundings_intact()) return "bytes outside y were written";
  const auto first = std::ranges::find_if(faults, [](const auto& fault) { return fault.has_value(); });
  return first == faults.end() ? std::nullopt : *first;
}

std::optional<std::string> MoeTrial::run(MoeOptions options) {
  PoisonedScratch scratch(context_);
  options.allocator = &scratch;
  y_.poison();
  enqueue(options);
  return judge();
}

}  // namespace matmux::verify
