#pragma once

#include <optional>

#include "matmux/context.hpp"
#include "matmux/device/common/quantize.hpp"

namespace matmux {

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
};

/// Fills `q` (e4m3, e5m2 or i8) and `scale` (f32) so that x is close to q * scale. `x` is (M,K), in BF16,
/// FP16 or FP32. `scale` is (1,1), (M,1) or (M, ceil(K/128)), as matmul() takes for scale_a. All may have any
/// strides.
void quantize(const View& q, const View& scale, const ConstView& x, const Context& context,
              const QuantizeOptions& options = {});

}  // namespace matmux
