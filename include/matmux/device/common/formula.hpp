// What follows the K sum, written once for every back end:
//
//   y = (activation(scale_a * scale_b * sum + bias) + residual) * out_scale
//
// Metal compiles this file and base.hpp, so they keep to C++17, and take no pointer or reference.
#pragma once

#include "matmux/device/common/base.hpp"

namespace matmux {

/// Group and block scales cover this many elements a side.
MATMUX_CONSTANT int kScaleBlock = 128;

/// From swiglu on they are gated: half of b's columns are gates and half ups, so c has half as many. swiglu
/// is silu(gate) * up, and the two geglus have the two gelus in silu's place. swiglu_oai is gpt-oss's: gate *
/// sigmoid(1.702 gate) * (up + 1).
enum class Activation : u8 { none, relu, gelu, gelu_tanh, silu, swiglu, geglu, geglu_tanh, swiglu_oai };

MATMUX_FN constexpr bool is_gated(Activation activation) { return activation >= Activation::swiglu; }

namespace formula {

#if defined(__CUDA_ARCH__)
MATMUX_FN float error_function(float x) { return erff(x); }
MATMUX_FN float times_sigmoid(float x, float of) { return __fdividef(x, 1 + __expf(-of)); }
#else
#ifdef __METAL_VERSION__
MATMUX_FN float exponential(float x) { return metal::exp(x); }
#else
MATMUX_FN float exponential(float x) { return __builtin_expf(x); }
#endif
MATMUX_FN float times_sigmoid(float x, float of) { return x / (1 + exponential(-of)); }

#if defined(__METAL_VERSION__) || defined(__HIP__)
/// Metal has no erf, nor has a clang without ROCm. This is Abramowitz and Stegun's 7.1.26, which is within
/// 1.5e-7 before rounding.
MATMUX_FN float error_function(float x) {
  const float sign = x < 0 ? -1.0F : 1.0F;
  const float t = 1 / (1 + 0.3275911F * sign * x);
  const float series =
      t * (0.254829592F + t * (-0.284496736F + t * (1.421413741F + t * (-1.453152027F + t * 1.061405429F))));
  return sign * (1 - series * exponential(-x * x));
}
#else
MATMUX_FN float error_function(float x) { return __builtin_erff(x); }
#endif
#endif

/// The two scales meet first, whatever their forms. So a huge scale and a tiny one cannot overflow on the
/// way, and a row gets the same bits whether its scale came as a token's or as the tensor's.
MATMUX_FN float linear(float sum, float row_scale, float column_scale, bool has_bias, float bias) {
  const float scale = row_scale * column_scale;
  return has_bias ? sum * scale + bias : sum * scale;
}

MATMUX_FN float gelu(float x) { return 0.5F * x * (1 + error_function(x * 0.70710678F)); }
MATMUX_FN float gelu_tanh(float x) { return times_sigmoid(x, x * (1.59576912F + 0.07135482F * x * x)); }

/// `up` counts only under a gated activation.
MATMUX_FN float activate(Activation activation, float x, float up) {
  switch (activation) {
    case Activation::relu: return x < 0 ? 0 : x;  // in this order a NaN stays
    case Activation::gelu: return gelu(x);
    case Activation::gelu_tanh: return gelu_tanh(x);
    case Activation::silu: return times_sigmoid(x, x);
    case Activation::swiglu: return times_sigmoid(x, x) * up;
    case Activation::geglu: return gelu(x) * up;
    case Activation::geglu_tanh: return gelu_tanh(x) * up;
    case Activation::swiglu_oai: return times_sigmoid(x, 1.702F * x) * (up + 1);
    case Activation::none: break;
  }
  return x;
}

// A limit clamps a gate from above, and an up from both sides. A NaN stays.
MATMUX_FN float clamp_gate(float gate, float limit) { return gate > limit ? limit : gate; }
MATMUX_FN float clamp_up(float up, float limit) { return up < -limit ? -limit : clamp_gate(up, limit); }

MATMUX_FN float finish(float y, bool has_residual, float residual, float out_scale) {
  return (has_residual ? y + residual : y) * out_scale;
}

}  // namespace formula
}  // namespace matmux
