// What comes before a product: a residual add, RMSNorm and quantisation, in one kernel.
#pragma once

#include <optional>

#include "matmux/context.hpp"
#include "matmux/device/common/quantize.hpp"

namespace matmux {

/// A model's residual stream. x is first added to it, and the sum, as it is stored, then stands for x.
struct ResidualAdd {
  /// The shape of x, in BF16, FP16 or FP32.
  ConstView residual;
  /// Receives x + residual, in the residual's type. It may be the residual or x itself.
  View sum;
};

struct QuantizeOptions {
  Granularity granularity = Granularity::token;
  /// For Granularity::tensor: `scale` is given, and is only read.
  bool static_scale = false;
  /// (1,K). With it, x first becomes x / sqrt(mean(x^2) + epsilon) * norm_weight, row by row.
  std::optional<ConstView> norm_weight{};
  float epsilon = 1e-6F;
  /// Any level but `off` waits for the previous kernel, and then lets the next one start.
  Pdl pdl = Pdl::automatic;
  Stream stream = nullptr;
  /// The b of the product that follows. With few rows, Hopper asks its start into L2 while the previous
  /// kernel ends, when the memory would be idle. It is a hint, which is safe even if that kernel writes b.
  std::optional<ConstView> prefetch{};
  /// Comes before the norm.
  std::optional<ResidualAdd> add{};
  /// As in Options. It rules out a dynamic scale for the whole tensor.
  bool batch_invariant = false;
};

/// Fills `q` (e4m3, e5m2 or i8) and `scale` (f32) so that x is close to q * scale. `x` is (M,K), in BF16,
/// FP16 or FP32. `scale` is (1,1), (M,1) or (M, ceil(K/128)), as matmul() takes for scale_a. All may have any
/// strides.
void quantize(const View& q, const View& scale, const ConstView& x, const Context& context,
              const QuantizeOptions& options = {});

/// As in QuantizeOptions.
struct NormOptions {
  float epsilon = 1e-6F;
  Pdl pdl = Pdl::automatic;
  Stream stream = nullptr;
  std::optional<ConstView> prefetch{};
  std::optional<ResidualAdd> add{};
  bool batch_invariant = false;
};

/// The same RMSNorm, for a product that takes its input unquantised: `y` is BF16, FP16 or FP32. An engine's
/// own norm would keep that product from loading its weight meanwhile, which this one lets it do.
void rms_norm(const View& y, const ConstView& x, const ConstView& weight, const Context& context,
              const NormOptions& options = {});

}  // namespace matmux
