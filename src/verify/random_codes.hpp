#pragma once

#include <optional>
#include <random>

#include "verify/mirrored_matrix.hpp"

namespace matmux::verify {

/// A random 4-bit weight in a checkpoint's form. It works out its own values from the formats' definitions,
/// and so shares nothing with the code that packs and decodes it.
class RandomCodes {
 public:
  /// With `is_exact`, every scale is a power of two near 1, so that sums of the weights are exact in FP32.
  /// Otherwise the weights are about 1 in size.
  RandomCodes(const Context& context, const Packing& packing, std::int64_t group, std::int64_t n,
              std::int64_t k, bool is_exact, std::mt19937& random);

  [[nodiscard]] float value(std::int64_t n, std::int64_t k);
  [[nodiscard]] ConstCodes on_device() const;
  [[nodiscard]] PackedWeight pack(const Context& context) const;

 private:
  Format format_;
  std::int64_t group_;
  MirroredMatrix codes_, scale_;
  std::optional<MirroredMatrix> zero_, global_scale_;
};

}  // namespace matmux::verify
