#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "matmux/options.hpp"

namespace matmux {

inline constexpr std::int64_t kMaxExtent = (std::int64_t{1} << 31) - 1;

/// The longest INT8 product that cannot overflow INT32.
inline constexpr std::int64_t kMaxIntegerK = kMaxExtent / 128 / 128;

/// A call's map and sink.
struct HookForms {
  bool has_map = false;
  bool has_sink = false;
  /// They are lambdas, so only the kernels that were compiled with them can run them.
  bool are_compiled = false;
  // Otherwise, their text.
  std::string map{};
  std::string sink{};
  std::vector<std::pair<std::string, DType>> buffers{};

  bool operator==(const HookForms&) const = default;
};

/// All that the planner knows of a call. It holds no address, and nothing about PDL: so results do not
/// depend on where the operands lie, or on how launches overlap.
struct Problem {
  std::int64_t m = 0;
  std::int64_t n = 0;  ///< of b
  std::int64_t k = 0;
  Operand a{};
  Operand b{};
  bool fast_accum = false;
  bool tf32 = false;
  EpilogueOps ops{};
  bool c_is_aligned = true;  ///< Layout::k_major holds of c, and of any residual
  HookForms hooks{};
  std::optional<int> split_k{};
  std::optional<Config> config{};
  bool batch_invariant = false;
  Grouping grouping = Grouping::none;
  std::int64_t groups = 1;     ///< the matrices of b
  std::int64_t batch = 1;      ///< the matrices of c, each of m rows
  std::int64_t top_k = 1;      ///< for the groupings of moe()
  DType wide_a = DType::bf16;  ///< See Mainloop.

  /// Packed operands in aligned allocations, with b stored (N,K) unless `b_is_k_by_n`. Of `ops`, vectorized
  /// is worked out here.
  static Problem packed(std::int64_t m, std::int64_t n, std::int64_t k, DType input, const EpilogueOps& ops,
                        bool b_is_k_by_n = false);
  static Problem packed(std::int64_t m, std::int64_t n, std::int64_t k, DType input, DType output) {
    return packed(m, n, k, input, EpilogueOps{.out = output});
  }

  /// The same problem with a weight from pack().
  [[nodiscard]] Problem with(const Packing& weight) const;

  /// The same problem for `count` matrices of b. Under Grouping::offsets, m counts the rows of all of them.
  [[nodiscard]] Problem grouped(Grouping how, std::int64_t count) const;

  /// Checks a call's arguments as matmul() does, and describes it. `lambdas` is for hooks that are not in
  /// `options`.
  static Problem of(const ConstView& c, const ConstView& a, const ConstView& b, const Options& options = {},
                    const HookForms& lambdas = {});

  [[nodiscard]] bool block_scaled() const { return a.block_scaled || b.block_scaled; }
  [[nodiscard]] bool is_gated() const { return matmux::is_gated(ops.activation); }
  /// Whether the gates are b's first half, and the ups its second.
  [[nodiscard]] bool has_halves() const { return is_gated() && !ops.interleaved; }
  [[nodiscard]] std::int64_t c_cols() const { return is_gated() ? n / 2 : n; }
  [[nodiscard]] Mainloop mainloop() const {
    return {a,
            b,
            has_halves(),
            fast_accum && is_fp8(a.type) && !block_scaled() && !b.packing.is_packed(),
            tf32 && a.type == DType::f32 && !b.packing.is_packed(),
            grouping,
            wide_a};
  }

  bool operator==(const Problem&) const = default;
};

/// Such as "(M,N,K) = (16,4096,4096), e4m3 x e4m3 -> bf16".
std::string describe(const Problem& problem);

}  // namespace matmux
