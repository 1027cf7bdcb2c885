// What a kernel is compiled for, beside its Tiling.
#pragma once

#include "matmux/device/common/formula.hpp"
#include "matmux/device/common/types.hpp"

namespace matmux {

/// A line is a row of a, a column of b, or a row of c.
enum class Layout : u8 {
  aligned,     ///< lines are contiguous, and start at multiples of 16 bytes
  transposed,  ///< the same holds of the transpose
  contiguous,  ///< lines are contiguous
  strided,
};

struct Operand {
  DType type = DType::e4m3;
  Layout layout = Layout::aligned;

  constexpr bool operator==(const Operand&) const = default;
};

/// What a main loop sums.
struct Mainloop {
  Operand a{};
  Operand b{};
  bool block_scaled = false;  ///< a scale changes along K, and so belongs to the sum
  bool gated = false;         ///< a tile takes columns from both halves of b
  bool fast_accum = false;
  bool tf32 = false;

  [[nodiscard]] MATMUX_FN constexpr bool sums_integers() const {
    return a.type == DType::i8 && !block_scaled;
  }
  [[nodiscard]] MATMUX_FN constexpr DType sum_type() const {
    return sums_integers() ? DType::i32 : DType::f32;
  }

  constexpr bool operator==(const Mainloop&) const = default;
};

/// Which of the epilogue's steps a call has.
struct Steps {
  DType out = DType::bf16;
  bool token_scale = false;
  bool channel_scale = false;
  bool has_bias = false;
  DType bias = DType::f32;
  Activation activation = Activation::none;
  bool has_residual = false;
  DType residual = DType::f32;
  bool has_out_scale = false;
  bool in_fours = true;  ///< c and the residual may be accessed four elements at a time

  /// Whether they are only scales and a bias, which is what LinearSteps can do.
  [[nodiscard]] MATMUX_FN constexpr bool are_linear() const {
    return activation == Activation::none && !has_residual && !has_out_scale && in_fours;
  }

  constexpr bool operator==(const Steps&) const = default;
};

/// How a kernel's results leave it.
enum class Store : u8 {
  rows,             ///< through shared memory, and out by ordinary stores: any type, layout and hook
  staged,           ///< by TMA, while the next tile is multiplied: 16-bit types; or from registers to a sink
  staged_residual,  ///< likewise, over a residual that TMA brought in during the main loop
  staged_bytes,     ///< by TMA, for FP8
  staged_words,     ///< by TMA, for 32-bit types
};

}  // namespace matmux
