#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "matmux/options.hpp"

namespace matmux {

inline constexpr std::int64_t kMaxExtent = (std::int64_t{1} << 31) - 1;

/// A line is a row of a, a column of b, or a row of c.
enum class Layout {
  aligned,     ///< lines are contiguous, and start at multiples of 16 bytes
  contiguous,  ///< lines are contiguous
  strided,
};

struct Operand {
  DType type = DType::e4m3;
  Layout layout = Layout::aligned;

  bool operator==(const Operand&) const = default;
};

/// All that the planner knows of a call. It holds no address, and nothing about PDL: so results do not
/// depend on where the operands lie, or on how launches overlap.
struct Problem {
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  Operand a{};
  Operand b{};
  Operand c{DType::bf16};
  std::optional<int> split_k{};
  std::optional<Config> config{};

  /// Packed operands in aligned allocations, with b stored (N,K).
  static Problem packed(std::int64_t m, std::int64_t n, std::int64_t k, DType input, DType output);

  /// Checks a call's arguments as matmul() does, and describes it.
  static Problem of(const ConstView& c, const ConstView& a, const ConstView& b, const Options& options = {});

  bool operator==(const Problem&) const = default;
};

/// Such as "(M,N,K) = (16,4096,4096), e4m3 x e4m3 -> bf16".
std::string describe(const Problem& problem);

}  // namespace matmux
