#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "matmux/matmux.hpp"
#include "timing/suite.hpp"

namespace matmux::tools {

/// Of a routed layer, these are the tokens, the intermediate size and the hidden size.
struct Size {
  std::int64_t m, n, k;
};

/// Shape by shape, with M rising.
std::vector<Size> sizes_of(std::span<const timing::Shape> shapes, std::vector<std::int64_t> ms);

/// Types, epilogue and kernel choice, as the command line's flags and Python's keywords give them.
struct ProblemForm {
  std::string dtype{};  ///< If it is empty: e4m3, or bf16 with `weights` or `experts`.
  std::string out_dtype{};
  std::string activation{};  ///< If it is empty: none, or swiglu in a routed layer.
  std::optional<float> limit{};
  bool interleaved = false;
  bool batch_invariant = false;
  bool fast_accum = false;
  bool tf32 = false;
  std::string config{};
  std::optional<int> split_k{};
  // For the commands that have no operands to learn these from.
  std::string scales = "tensor";
  bool has_bias = false;
  bool has_residual = false;
  bool b_is_k_by_n = false;
  /// A packed format, or an 8-bit type under a 16-bit `dtype`. If it is empty, b has a's type.
  std::string weights{};
  std::optional<std::int64_t> group{};
  bool has_zero_points = false;
  std::string scale_dtype{};  ///< Of INT4's scales. If it is empty: a's type, or bf16 under FP8.
  /// Each gives the number of b's matrices, and says how a's rows go with them.
  std::optional<std::int64_t> batch{}, offsets{}, counts{};
  // These make it a routed layer, whose first product `config` then forces.
  std::optional<std::int64_t> experts{}, top_k{};
  std::optional<bool> sorts{};
  std::string down_config{};

  [[nodiscard]] bool is_layer() const { return experts.has_value(); }

  [[nodiscard]] Problem problem(std::int64_t m, std::int64_t n, std::int64_t k) const;
  [[nodiscard]] MoeProblem layer(std::int64_t tokens, std::int64_t intermediate, std::int64_t hidden) const;
  [[nodiscard]] std::vector<Problem> problems(std::span<const Size> sizes) const;
  [[nodiscard]] std::vector<MoeProblem> layers(std::span<const Size> sizes) const;

  /// The values of M that `tune` takes by default.
  [[nodiscard]] std::vector<std::int64_t> tuning_ms(const Device& device) const;

  [[nodiscard]] Activation activation_or(Activation otherwise) const {
    return activation.empty() ? otherwise : parse_activation(activation);
  }
  [[nodiscard]] std::optional<Config> forced() const;
};

}  // namespace matmux::tools
