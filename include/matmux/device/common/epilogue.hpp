// Where the numbers of the formula come from, and which of its steps a kernel has.
#pragma once

#include "matmux/device/common/recipe.hpp"
#include "matmux/device/common/strided.hpp"

namespace matmux {

struct ScaleParam {
  const float* address;  ///< read when the kernel runs; null for a plain number
  i64 stride;            ///< between tokens or channels
  float number;

  [[nodiscard]] MATMUX_FN float read() const { return address != nullptr ? *address : number; }
};

struct EpilogueParams {
  Steps steps;
  int m, n;  ///< of c
  Strided<void> c;
  ScaleParam scale_a, scale_b, out_scale;
  Strided<const void> bias, residual;
};

/// The scales that change along K, with the K blocks as their columns. One may be null.
struct BlockScales {
  Strided<const void> a, b;
};

/// How much of the steps is known when a kernel is compiled.
enum class Knowledge { none, all_but_linear, all };

/// For a kernel that serves one kind of call: every other step is compiled away.
template <Steps kSteps>
struct FixedSteps {
  static constexpr Knowledge knowledge = Knowledge::all;
  static MATMUX_FN constexpr Steps of(const EpilogueParams& /*params*/) { return kSteps; }
};

/// Leaves open what costs next to nothing to leave open: the scales and the bias.
template <DType kOut>
struct LinearSteps {
  static constexpr Knowledge knowledge = Knowledge::all_but_linear;
  static MATMUX_FN Steps of(const EpilogueParams& params) {
    const Steps& s = params.steps;
    return {kOut, s.token_scale, s.channel_scale, s.has_bias, s.bias};
  }
};

struct AnySteps {
  static constexpr Knowledge knowledge = Knowledge::none;
  static MATMUX_FN const Steps& of(const EpilogueParams& params) { return params.steps; }
};

/// The steps, apart, so that a kernel can do once for a row or a column what belongs to it. Construction
/// reads global memory, so under PDL it comes after the wait.
template <class Known>
class Epilogue {
 public:
  static constexpr Knowledge knowledge = Known::knowledge;

  MATMUX_FN explicit Epilogue(const EpilogueParams& params)
      : p_(params),
        scale_((steps().token_scale ? 1 : p_.scale_a.read()) *
               (steps().channel_scale ? 1 : p_.scale_b.read())),
        out_scale_(steps().has_out_scale ? p_.out_scale.read() : 1) {}

  [[nodiscard]] MATMUX_FN const EpilogueParams& params() const { return p_; }
  [[nodiscard]] MATMUX_FN Steps steps() const { return Known::of(p_); }
  [[nodiscard]] MATMUX_FN bool is_gated() const { return steps().activation == Activation::swiglu; }

  struct alignas(8) Column {
    float scale, bias;
  };

  /// `n` counts b's columns.
  [[nodiscard]] MATMUX_FN Column column(i64 n) const {
    return {steps().channel_scale ? scale_ * p_.scale_b.address[n * p_.scale_b.stride] : scale_,
            steps().has_bias ? p_.bias.read(steps().bias, 0, n) : 0};
  }

  [[nodiscard]] MATMUX_FN float row_scale(i64 m) const {
    return steps().token_scale ? p_.scale_a.address[m * p_.scale_a.stride] : 1;
  }

  [[nodiscard]] MATMUX_FN float linear(float sum, float row, Column col) const {
    return formula::linear(sum, row, col.scale, knowledge != Knowledge::all || steps().has_bias, col.bias);
  }

  [[nodiscard]] MATMUX_FN float activate(float x, float up) const {
    return formula::activate(steps().activation, x, up);
  }

  [[nodiscard]] MATMUX_FN float residual(i64 m, i64 n) const {
    return steps().has_residual ? p_.residual.read(steps().residual, m, n) : 0;
  }

  [[nodiscard]] MATMUX_FN float finish(float y, float residual) const {
    return formula::finish(y, steps().has_residual, residual, out_scale_);
  }

 private:
  const EpilogueParams& p_;
  float scale_;
  float out_scale_;
};

}  // namespace matmux
