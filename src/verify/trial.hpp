#pragma once

#include <cmath>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "verify/mirrored_matrix.hpp"

namespace matmux::verify {

/// With small integers, every scale is a power of two, and results must be exact unless an activation curves.
enum class Values { small_integers, normal };

enum class Scaling { none, number, tensor, line, block };

struct Case {
  std::int64_t m, n, k;
  DType a_type = DType::e4m3;
  DType b_type = a_type;
  DType c_type = default_output(a_type, true);
  Values values = Values::normal;
  Scaling scale_a = c_type == DType::i32 ? Scaling::none : Scaling::number;
  Scaling scale_b = c_type == DType::i32 ? Scaling::none : Scaling::tensor;
  std::optional<DType> bias{};
  Activation activation = Activation::none;
  std::optional<DType> residual{};
  bool residual_is_c = false;
  Scaling out_scale = Scaling::none;
  bool fast_accum = false;
  bool tf32 = false;
  Placement a{};
  Placement b{.transposed = true};
  Placement c{};       ///< and the residual's
  Placement extras{};  ///< of the scales and the bias
  unsigned seed = 1;
  /// With a format, b is packed, and b_type, scale_b and b's placement do not count.
  Packing packing{};
  std::int64_t group = packing.scale_depth;
  std::optional<float> limit{};
  bool interleaved = false;
};

/// Normal values, or small integers.
MirroredMatrix draw_matrix(const Context& context, DType type, std::int64_t rows, std::int64_t cols,
                           Values values, std::mt19937& random, const Placement& placement = {},
                           std::int64_t guard_bytes = 0);

/// A scale near `size`.
float draw_scale_near(float size, Values values, std::mt19937& random);

/// The right value for column `n` of c, before any residual. `linear(n)` gives that of a column of b.
template <class Linear>
Expected activated(const Case& spec, std::int64_t n, const Linear& linear) {
  if (!is_gated(spec.activation)) return linear(n).activated(spec.activation, {});
  const double limit = spec.limit.value_or(INFINITY);
  const Expected up = linear(spec.interleaved ? 2 * n + 1 : spec.n / 2 + n).clamped(-limit, limit);
  return linear(spec.interleaved ? 2 * n : n).clamped(-INFINITY, limit).activated(spec.activation, up);
}

/// What a result of this case, by these options, must meet.
Tolerance tolerance_for(const Case& spec, const Problem& problem, const Device& device);

/// Random arguments and the right answer, to hold any number of calls against, element by element.
class Trial {
 public:
  Trial(const Context& context, const Case& spec);

  [[nodiscard]] MirroredMatrix& a() { return a_; }
  [[nodiscard]] MirroredMatrix& b() { return b_; }
  [[nodiscard]] MirroredMatrix& c() { return c_; }

  /// Every other matrix that a call reads.
  [[nodiscard]] std::vector<MirroredMatrix*> extras();

  /// The case's scales and steps, added to `options`.
  [[nodiscard]] Options complete(Options options = {}) const;
  [[nodiscard]] Problem problem(const Options& options = {}) const;
  void enqueue(const Options& options = {}) const;

  /// Changes the right answer, as a map does the result.
  void expect_mapped(const std::function<Expected(std::int64_t, std::int64_t, const Expected&)>& map);

  /// Waits for the device, and returns the first thing wrong with c. It resets c for the next call.
  std::optional<std::string> judge(const Options& options = {});

  std::optional<std::string> run(const Options& options = {}) {
    enqueue(options);
    return judge(options);
  }

 private:
  struct DrawnScale {
    Scaling form = Scaling::none;
    float number = 1;
    std::optional<MirroredMatrix> stored;

    [[nodiscard]] Scale argument() const { return stored ? Scale(stored->device()) : Scale(number); }
    [[nodiscard]] double at(std::int64_t row, std::int64_t col);
  };

  DrawnScale draw_scale(Scaling form, std::int64_t rows, std::int64_t cols, float size);
  MirroredMatrix draw(DType type, std::int64_t rows, std::int64_t cols, const Placement& placement,
                      std::int64_t guard_bytes = 0);
  void draw_packed();
  [[nodiscard]] ConstView b_on_device() const { return packed_ ? packed_->transposed() : b_.device(); }
  void work_out_answer();
  void reset_c();

  Context context_;
  Case spec_;
  std::mt19937 random_;
  MirroredMatrix a_, b_, c_;
  std::optional<PackedWeight> packed_;  ///< Where there is one, b_ holds its values.
  DrawnScale scale_a_, scale_b_, out_scale_;
  std::optional<MirroredMatrix> bias_, residual_;
  std::vector<Expected> expected_;
};

}  // namespace matmux::verify
