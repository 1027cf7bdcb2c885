#pragma once

#include "timing/workload.hpp"
#include "verify/random_experts.hpp"

namespace matmux::timing {

/// As Workload, for the routed layer. Each token takes distinct experts, evenly at random, and the calls
/// rotate through so many routings that no expert stays in L2.
class LayerWorkload {
 public:
  /// The pool has x's type.
  LayerWorkload(OperandPool& pool, const MoeProblem& problem);

  /// The problem that these operands make.
  [[nodiscard]] MoeProblem packed_problem() const;

  /// Runs the layer once, and compares its first and last tokens with dense products, expert by expert. Of
  /// `options`, only those about launching and planning count. Where they force nothing, the problem's own
  /// choices hold.
  [[nodiscard]] std::optional<std::string> check(const MoeOptions& options) const;

  /// It keeps a reference to the workload.
  [[nodiscard]] RecordedCalls record(const MoeOptions& options) const;

 private:
  [[nodiscard]] const Context& context() const { return pool_.context(); }
  [[nodiscard]] Experts extras_for(const Problem& product);
  [[nodiscard]] std::array<Experts, 2> experts(std::int64_t copy) const;
  [[nodiscard]] MoeOptions complete(MoeOptions options) const;
  [[nodiscard]] std::vector<double> expected_for(std::int64_t token) const;
  void enqueue(const MoeOptions& options, std::int64_t call) const;

  const OperandPool& pool_;
  MoeProblem problem_;
  Constants constants_;
  Weights gate_up_, down_;
  std::array<Experts, 2> extras_;  ///< the projections' scales and biases
  std::vector<verify::MirroredIndices> routings_;
  verify::MirroredMatrix x_;
  ConstView routing_weights_;
  std::optional<ConstView> residual_;
  Buffer y_memory_;
  View y_;
  std::array<std::vector<double>, 2> expected_;
};

}  // namespace matmux::timing
