// The epilogue as a kernel runs it: which operations it has, and where their numbers come from.
#pragma once

#include "matmux/device/common/kernel_spec.hpp"
#include "matmux/device/common/strided.hpp"

namespace matmux {

struct ScaleParam {
  const float* address;  ///< read when the kernel runs; null for a plain number
  i64 stride;            ///< between tokens or channels
  float number;          ///< It also multiplies each channel's scale.
  i64 batch_stride = 0;

  [[nodiscard]] MATMUX_FN float read() const { return address != nullptr ? *address : number; }
  [[nodiscard]] MATMUX_FN const float* at(i64 line, i64 matrix) const {
    return address + (line * stride + matrix * batch_stride);
  }
};

struct EpilogueParams {
  EpilogueOps ops;
  int m, n;  ///< of c
  Strided<void> c;
  ScaleParam scale_a, scale_b, out_scale;
  Strided<const void> bias, residual;
  float limit = 0;
};

/// The pass that adds up each token's pairs, in the order of its ids.
struct CombineParams {
  Routing routing;
  const int* places;  ///< See RouteParams.
  Strided<const void> terms;
  EpilogueParams epilogue;
};

/// The scales that change along K, with the K blocks as their columns. One may be null.
struct BlockScales {
  Strided<const void> a, b;
};

/// A static epilogue, for a kernel that serves one kind of call. All other operations are compiled away.
template <EpilogueOps kOps>
struct StaticOps {
  static constexpr Specialization specialization = Specialization::full;
  static MATMUX_FN constexpr EpilogueOps of(const EpilogueParams& /*params*/) { return kOps; }
};

/// Only the scales and the bias are dynamic, which costs next to nothing.
template <DType kOut>
struct LinearOps {
  static constexpr Specialization specialization = Specialization::linear;
  static MATMUX_FN EpilogueOps of(const EpilogueParams& params) {
    const EpilogueOps& s = params.ops;
    return {kOut, s.token_scale, s.channel_scale, s.has_bias, s.bias};
  }
};

struct DynamicOps {
  static constexpr Specialization specialization = Specialization::none;
  static MATMUX_FN const EpilogueOps& of(const EpilogueParams& params) { return params.ops; }
};

/// The operations one by one, so that a kernel can look up once what a whole row or column shares. The
/// constructor reads global memory, so under PDL it must come after the wait.
template <class Ops>
class Epilogue {
 public:
  static constexpr Specialization specialization = Ops::specialization;

  MATMUX_FN explicit Epilogue(const EpilogueParams& params)
      : p_(params),
        scale_a_(ops().token_scale ? 1 : p_.scale_a.read()),
        scale_b_(ops().channel_scale ? p_.scale_b.number : p_.scale_b.read()),
        out_scale_(ops().has_out_scale ? p_.out_scale.read() : 1) {}

  [[nodiscard]] MATMUX_FN const EpilogueParams& params() const { return p_; }
  [[nodiscard]] MATMUX_FN EpilogueOps ops() const { return Ops::of(p_); }
  [[nodiscard]] MATMUX_FN bool is_gated() const { return matmux::is_gated(ops().activation); }

  struct alignas(8) Column {
    float scale, bias;
  };

  /// `n` counts b's columns.
  [[nodiscard]] MATMUX_FN Column column(i64 n, const Group& group = {}) const {
    return {ops().channel_scale ? *p_.scale_b.at(n, group.b) * scale_b_ : scale_b_,
            ops().has_bias ? p_.bias.read(ops().bias, 0, n, group.b) : 0};
  }

  /// The column of b behind column `n` of c. Under a gated activation, `half` is 0 for the gate and 1 for the
  /// up.
  [[nodiscard]] MATMUX_FN i64 column_of_b(i64 n, int half) const {
    return ops().interleaved ? 2 * n + half : n + half * i64{p_.n};
  }

  [[nodiscard]] MATMUX_FN float row_scale(i64 m, const Group& group = {}) const {
    return ops().token_scale ? *p_.scale_a.at(group.row_of_a(m), group.a) : scale_a_;
  }

  [[nodiscard]] MATMUX_FN float linear(float sum, float row, Column col) const {
    return formula::linear(sum, row, col.scale, specialization != Specialization::full || ops().has_bias,
                           col.bias);
  }

  [[nodiscard]] MATMUX_FN float activate(float x, float up) const {
    if (ops().has_limit)
      return formula::activate(ops().activation, formula::clamp_gate(x, p_.limit),
                               formula::clamp_up(up, p_.limit));
    return formula::activate(ops().activation, x, up);
  }

  [[nodiscard]] MATMUX_FN float residual(i64 m, i64 n) const {
    return ops().has_residual ? p_.residual.read(ops().residual, m, n) : 0;
  }

  [[nodiscard]] MATMUX_FN float finish(float y, float residual) const {
    return formula::finish(y, ops().has_residual, residual, out_scale_);
  }

 private:
  const EpilogueParams& p_;
  float scale_a_, scale_b_, out_scale_;
};

template <KernelSpec S>
using EpilogueOf = Epilogue<conditional_t<
    S.specialization == Specialization::full, StaticOps<S.epilogue>,
    conditional_t<S.specialization == Specialization::linear, LinearOps<S.epilogue.out>, DynamicOps>>>;

}  // namespace matmux
