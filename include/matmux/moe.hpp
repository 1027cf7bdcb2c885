// The routed feed-forward layer of a mixture of experts.
#pragma once

#include <optional>

#include "matmux/context.hpp"
#include "matmux/device/common/quantize.hpp"

namespace matmux {

/// One projection of every expert. Each view is a batch with a matrix for each expert, or one that all share.
struct Experts {
  /// (N,K), as checkpoints hold it: in x's type, in FP8 or INT8, or from pack().
  ConstView weight;
  /// FP32: one number; (N,1) per channel; or (ceil(N/128), ceil(K/128)) per block.
  Scale scale{};
  /// (1,N).
  std::optional<ConstView> bias{};
};

/// What shares a name with a member of Options means the same.
struct MoeOptions {
  Activation activation = Activation::swiglu;
  std::optional<float> limit{};
  bool interleaved = false;
  /// The shape of y. It may be y itself.
  std::optional<ConstView> residual{};
  Pdl pdl = Pdl::automatic;
  /// It speaks of both projections' weights and scales.
  bool constant_b = false;
  bool batch_invariant = false;
  /// These bypass the planner. See MoePlan.
  std::optional<bool> sorts{};
  std::optional<Config> gate_up_config{};
  std::optional<Config> down_config{};
  Stream stream = nullptr;
  Allocator* allocator = nullptr;
};

/// y[t] = residual[t] + the sum over j of weights[t,j] * down[e](activation(gate_up[e](x[t]))), with e =
/// ids[t,j].
///
/// x and y are (T,H), and y may be x itself. `ids` and `weights` are (T,k). An id that names no expert
/// contributes nothing. The call never waits for the device, so it can be captured in a graph, and it always
/// gives the same bits.
void moe(const View& y, const ConstView& x, const Experts& gate_up, const Experts& down, const Indices& ids,
         const ConstView& weights, const Context& context, const MoeOptions& options = {});

/// All that the planner knows of a call of moe().
struct MoeProblem {
  /// One expert's products, as if it took every token, and multiplied it unquantised. m counts the tokens.
  /// `down` has y's type, and the residual.
  Problem gate_up, down;
  std::int64_t experts = 1;
  std::int64_t top_k = 1;
  std::optional<bool> sorts{};

  /// Checks a call's arguments as moe() does, and describes it.
  static MoeProblem of(const ConstView& y, const ConstView& x, const Experts& gate_up, const Experts& down,
                       const Indices& ids, const ConstView& weights, const MoeOptions& options = {});

  /// The same layer on another number of tokens.
  [[nodiscard]] MoeProblem with_tokens(std::int64_t tokens) const;

  /// A longer batch is cut into pieces of so many tokens, which keeps its scratch memory to about 1 GiB.
  [[nodiscard]] std::int64_t most_tokens() const;

  bool operator==(const MoeProblem&) const = default;
};

/// Where a call keeps what passes between its launches, in bytes from the start of its scratch memory.
struct MoeScratch {
  std::int64_t tokens = 0, places = 0, lists[2] = {};
  std::int64_t quantized_x = 0, scales_of_x = 0;
  std::int64_t middle = 0, quantized_middle = 0, scales_of_middle = 0;
  std::int64_t terms = 0;
  std::int64_t bytes = 0;
};

/// The launches for a batch of at most most_tokens().
///
/// One that sorts has a pass that sorts the pairs of a token and an expert, two grouped products, and a pass
/// that adds up each token's terms. Before each product, 8-bit experts quantise their input. For many tokens
/// and wide experts, that pass also sorts x, whatever the experts' type. A few tokens need no sort: they take
/// just the two products, pair by pair, which quantise for themselves.
struct MoePlan {
  struct Product {
    Problem problem;
    Plan plan;
    std::optional<Quantization> quantization{};  ///< of its input
  };

  bool sorts = true;
  Product gate_up, down;
  EpilogueOps sum_ops{};  ///< of the last pass
  MoeScratch scratch{};

  [[nodiscard]] double estimated_us() const;
};

/// For the first piece of the batch. Pure, as plan() of a product is.
MoePlan plan(const MoeProblem& problem, const Device& device,
             const TuningTable& table = TuningTable::built_in());

/// Compiles and loads, in parallel, the kernels that these calls will use.
void prepare(std::span<const MoeProblem> problems, const Context& context);

std::string describe(const MoeProblem& problem);

}  // namespace matmux
