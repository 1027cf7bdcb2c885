// A linear layer as one function, on tensors that the caller owns.
#pragma once

#include <optional>

#include "matmux/communicator.hpp"
#include "matmux/quantize.hpp"

namespace matmux {

/// The RMSNorm that x passes through first. It shares the quantiser's kernel, if there is one.
struct InputNorm {
  /// (1,K).
  ConstView weight;
  float epsilon = 1e-6F;
  std::optional<ResidualAdd> add{};
};

/// Scales are BF16, FP16 or FP32, and multiply. Each 16-bit one costs a small launch, which widens it.
struct LinearOptions {
  /// (1,1); (N,1) per channel; or (ceil(N/128), ceil(K/128)) per block. An FP8 or INT8 weight needs it.
  std::optional<ConstView> weight_scale{};
  /// (1,1): a calibrated scale for x. Without one, each call finds its own.
  std::optional<ConstView> input_scale{};
  /// Whether x is quantised first: to INT8 for an INT8 weight, and otherwise to E4M3. By default it is for an
  /// FP8 or INT8 weight, and for no other. An int4 weight in groups of 128 may ask for it.
  std::optional<bool> quantize_input{};
  /// By default: `tensor` with an input_scale, `group` with block scales, and otherwise `token`.
  std::optional<Granularity> granularity{};
  std::optional<InputNorm> norm{};
  /// A promise that the weight and its scale have not been written since the last synchronisation, as in
  /// Options::constant_b. A call that quantises or normalises x needs none.
  bool constant_weight = false;
  /// With it, each rank holds a part of K, as in matmul_all_reduce().
  Communicator* communicator = nullptr;

  // As in Options.
  std::optional<ConstView> bias{};
  std::optional<ConstView> residual{};
  Activation activation = Activation::none;
  std::optional<float> limit{};
  bool interleaved = false;
  bool batch_invariant = false;
  Pdl pdl = Pdl::automatic;
  Stream stream = nullptr;
  /// A call may hold two of its buffers at once: one for what becomes of x, and one for the product.
  Allocator* allocator = nullptr;
};

/// y = activation(x @ weight^T + bias) + residual. `x` is (M,K), in BF16, FP16 or FP32. `weight` is (N,K), as
/// checkpoints store it: in x's type, in FP8 or INT8, or the view of a PackedWeight.
void linear(const View& y, const ConstView& x, const ConstView& weight, const Context& context,
            const LinearOptions& options = {});

}  // namespace matmux
