// The one description of a product's kernel. A KernelSpec is the kernel's template argument, and the compiled
// text, the cache key, the tuning key and `explain` all derive from it (see src/plan/spec_text.cpp).
#pragma once

#include "matmux/device/common/formula.hpp"
#include "matmux/device/common/groups.hpp"
#include "matmux/device/common/packing.hpp"
#include "matmux/device/common/tiling.hpp"
#include "matmux/device/common/types.hpp"

namespace matmux {

enum class Family {
  sm90_skinny,
  sm90_persistent,
  sm80_general,
  cpu_blocked,
  metal_matmul2d,
  cdna_tiled,
  sm100_persistent
};

/// A family that can be compiled around a user's lambdas specializes this in its kernel's file, with an alias
/// `Kernel<KernelSpec>` and `architecture`, the compute capability whose instructions it needs.
template <Family>
struct FusedFamily;

/// How an operand lies in memory. A "line" of an operand runs along K: it is a row of a or a column of b.
enum class Layout : u8 {
  k_major,            ///< Lines are contiguous and TMA-aligned: each starts at a multiple of 16 bytes.
  mn_major,           ///< The transpose is contiguous and TMA-aligned.
  k_major_unaligned,  ///< Lines are contiguous, but may start anywhere.
  strided,
};

struct Operand {
  /// As it is stored. For a packed operand, it is the type that its codes are decoded to.
  DType type = DType::e4m3;
  Layout layout = Layout::k_major;
  /// Its scale changes every 128 of K, so the main loop must apply it. Other scales wait for the epilogue.
  bool block_scaled = false;
  Packing packing{};

  constexpr bool operator==(const Operand&) const = default;
};

/// What the main loop multiplies, and how it accumulates.
struct Mainloop {
  Operand a{};
  Operand b{};
  bool gated = false;       ///< A tile takes columns from both halves of b, the gate and the up.
  bool fast_accum = false;  ///< FP8 sums stay in the tensor cores' short accumulator.
  bool tf32 = false;
  Grouping grouping = Grouping::none;
  DType wide_a = DType::bf16;  ///< a's type in memory, where quantizes_a()

  [[nodiscard]] MATMUX_FN constexpr bool block_scaled() const { return a.block_scaled || b.block_scaled; }
  /// Whether b is stored narrower than it is multiplied, so that the kernel has to widen it.
  [[nodiscard]] MATMUX_FN constexpr bool decodes_b() const {
    return b.packing.is_packed() || size_of(b.type) < size_of(a.type);
  }
  /// Whether the kernel itself quantises a, by groups of 128. A pair has only one row, so that costs less
  /// than a launch.
  [[nodiscard]] MATMUX_FN constexpr bool quantizes_a() const {
    return goes_by_pairs(grouping) && size_of(a.type) == 1;
  }
  [[nodiscard]] MATMUX_FN constexpr bool loads_a_by_tma() const {
    return grouping != Grouping::gathered && !quantizes_a();
  }
  /// The type in which the operands are multiplied. Two FP8 operands may differ, and then this is a's.
  [[nodiscard]] MATMUX_FN constexpr DType multiplied_type() const {
    return b.packing.is_packed() ? b.type : a.type;
  }
  [[nodiscard]] MATMUX_FN constexpr bool sums_integers() const {
    return a.type == DType::i8 && !block_scaled();
  }
  [[nodiscard]] MATMUX_FN constexpr DType sum_type() const {
    return sums_integers() ? DType::i32 : DType::f32;
  }

  constexpr bool operator==(const Mainloop&) const = default;
};

/// Which operations of the epilogue a call has; formula.hpp has their arithmetic.
struct EpilogueOps {
  DType out = DType::bf16;
  bool token_scale = false;
  bool channel_scale = false;
  bool has_bias = false;
  DType bias = DType::f32;
  Activation activation = Activation::none;
  bool has_residual = false;
  DType residual = DType::f32;
  bool has_out_scale = false;
  bool vectorized = true;  ///< c and the residual may be accessed four elements at a time.
  bool has_limit = false;
  bool interleaved = false;  ///< Gates and ups alternate in b. Otherwise the gates are its first half.

  /// Whether they are only scales and a bias, which is what Specialization::linear can do.
  [[nodiscard]] MATMUX_FN constexpr bool are_linear() const {
    return activation == Activation::none && !has_residual && !has_out_scale && vectorized;
  }

  constexpr bool operator==(const EpilogueOps&) const = default;
};

/// How much of the epilogue is static. A kernel compiled at run time is fully specialized. One that is
/// compiled ahead, around a user's lambdas, has to read some or all of its EpilogueOps when it runs.
enum class Specialization : u8 {
  none,
  linear,  ///< The output type is static, the scales and the bias are dynamic, and there is nothing else.
  full,
};

/// How a kernel writes its results.
enum class Store : u8 {
  rows,             ///< Through shared memory and ordinary stores. This serves any type, layout and hook.
  staged,           ///< 16-bit results by TMA, during the next tile; or from registers straight to a sink.
  staged_residual,  ///< As `staged`, over a residual that TMA brought in during the main loop.
  staged_bytes,     ///< FP8 results by TMA.
  staged_words,     ///< 32-bit results by TMA.
};

struct KernelSpec {
  Tiling tiling{};
  Mainloop loop{};
  Store store = Store::rows;
  EpilogueOps epilogue{};
  Specialization specialization = Specialization::full;

  constexpr bool operator==(const KernelSpec&) const = default;
};

}  // namespace matmux
