#pragma once

#include "verify/random_experts.hpp"

namespace matmux::verify {

struct MoeCase {
  /// One expert's first product: m counts the tokens, k is H, and c_type and the residual are y's. The down
  /// product has the same types, scales and bias.
  Case gate_up;
  std::int64_t experts = 1;
  std::int64_t top_k = 1;
  /// The share of the ids that name no expert, and of the rest, the share that name the first.
  double absent = 0, crowded = 0;
  bool is_64_bit = false;
  DType weight_type = DType::f32;
};

/// As Trial, for moe(). Rounding the intermediate values adds noise, so each result must lie within a few
/// deviations of that noise. Scratch memory starts out full of NaN.
class MoeTrial {
 public:
  MoeTrial(const Context& context, const MoeCase& spec);

  [[nodiscard]] MirroredMatrix& y() { return y_; }
  [[nodiscard]] MoeProblem problem(const MoeOptions& options = {}) const;

  /// Draws other ids, in the same memory.
  void reroute();
  /// For `tokens` from `first` on, or for all.
  void enqueue(const MoeOptions& options = {}, std::int64_t first = 0,
               std::optional<std::int64_t> tokens = {}) const;
  std::optional<std::string> judge();
  std::optional<std::string> run(MoeOptions options = {});

 private:
  [[nodiscard]] MoeOptions complete(MoeOptions options) const;
  [[nodiscard]] std::optional<std::string> judge_token(std::int64_t token);

  Context context_;
  MoeCase spec_;
  std::mt19937 random_;
  std::int64_t middle_;
  RandomExperts gate_up_, down_;
  MirroredIndices ids_;
  MirroredMatrix x_, weights_, y_;
  std::optional<MirroredMatrix> residual_;
};

}  // namespace matmux::verify
