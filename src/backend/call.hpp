// A call's arguments on their way from the interface to a kernel's parameters.
#pragma once

#include "matmux/device/common/epilogue.hpp"
#include "matmux/hooks.hpp"
#include "matmux/quantize.hpp"

namespace matmux {

template <class Void>
Strided<Void> strided(const BasicView<Void>& view) {
  return {view.data, view.row_stride, view.col_stride, view.batch > 1 ? view.batch_stride : 0};
}

/// Scratch memory from a caller's allocator. Null if there is none, or if `bytes` is zero.
Buffer borrow_from(Allocator* allocator, std::int64_t bytes, Stream stream);

/// One validated, non-empty product.
struct Call {
  const View& c;
  const ConstView& a;
  const ConstView& b;
  const Options& options;
  const detail::ErasedHooks* lambdas;
  const GroupParams* groups = nullptr;  ///< from moe(), whose own pass lists the tiles

  [[nodiscard]] EpilogueParams epilogue(const Problem& problem) const;
  [[nodiscard]] BlockScales block_scales(const Problem& problem) const;
  /// Empty unless b is packed.
  [[nodiscard]] PackedMatrix packed_matrix() const;

  [[nodiscard]] Buffer callers_scratch(std::int64_t bytes) const {
    return borrow_from(options.allocator, bytes, options.stream);
  }
  /// For a call with offsets or counts.
  [[nodiscard]] ListParams list_params(const Plan& plan, void* memory) const;
};

/// For a pass that only adds any residual to its sums.
EpilogueParams adding_epilogue(const EpilogueOps& ops, const View& c,
                               const std::optional<ConstView>& residual);

/// For a kernel that leaves its bare sums in `planes`, for a reducer.
EpilogueParams no_epilogue(const Problem& kernel_problem, void* planes);

/// One validated call of quantize(), or of rms_norm(), which has no scale.
struct QuantizeCall {
  const View& q;
  const View& scale;
  const ConstView& x;
  const QuantizeOptions& options;
  Quantization form;
  bool batch_invariant = false;
  const int* places = nullptr;  ///< for a form that scatters

  [[nodiscard]] std::string_view operation() const { return form.has_scales() ? "quantize" : "rms_norm"; }

  [[nodiscard]] QuantizeParams params() const {
    const ResidualAdd add = options.add.value_or(ResidualAdd{});
    return {.x = strided(x),
            .norm_weight = strided(options.norm_weight.value_or(ConstView{})),
            .residual = strided(add.residual),
            .q = strided(q),
            .scale = strided(scale),
            .sum = strided(add.sum),
            .m = q.rows,
            .k = x.cols,
            .epsilon = options.epsilon,
            .places = places,
            .top_k = form.scatters ? u32(q.rows / x.rows) : 1};
  }
};

}  // namespace matmux
