#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "matmux/matmux.hpp"
#include "timing/suite.hpp"

namespace matmux::tools {

/// Types, steps and kernel choice, as the command line's flags and Python's keywords give them.
struct ProblemForm {
  std::string dtype{};  ///< If it is empty: e4m3, or bf16 with `weights`.
  std::string out_dtype{};
  std::string activation = "none";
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

  [[nodiscard]] Problem problem(std::int64_t m, std::int64_t n, std::int64_t k) const;

  /// Shape by shape, with M rising.
  [[nodiscard]] std::vector<Problem> problems(std::span<const timing::Shape> shapes,
                                              std::vector<std::int64_t> ms) const;

  [[nodiscard]] std::optional<Config> forced() const {
    return config.empty() ? std::nullopt : std::optional(parse_config(config));
  }
};

}  // namespace matmux::tools
