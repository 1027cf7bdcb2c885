// Checks that name the operation, the rule and the values.
#pragma once

#include <initializer_list>
#include <string_view>

#include "matmux/problem.hpp"

namespace matmux {

/// What an argument may be beyond one plain matrix.
enum class Takes { matrix, batch, batch_or_packed };

/// A view, and what to call it.
struct Argument {
  std::string_view operation;
  std::string_view name;
  ConstView view;

  /// What holds of any view: its extents, its pointer, and that its offsets can be computed.
  void require_addressable(Takes takes = Takes::matrix) const;
  void require_batch(std::int64_t batch) const;
  void require_batch_or_one(std::int64_t batch) const;
  void require_shape(std::int64_t rows, std::int64_t cols) const;
  void require_type(std::initializer_list<DType> allowed) const;

  // For outputs.
  void require_distinct_elements() const;
  void require_apart_from(const Argument& other) const;
};

/// The first 32 bits of each index, which is enough to say where they lie.
inline ConstView words_of(const Indices& indices) {
  const int words = indices.is_64_bit ? 2 : 1;
  return {indices.data,
          DType::i32,
          indices.rows,
          indices.cols,
          words * indices.row_stride,
          words * indices.col_stride};
}

void require_addressable(std::string_view operation, std::string_view name, const Indices& indices);

/// The part of Problem::of() that looks at no memory: `a` and `c` may have null pointers, which count as
/// aligned.
Problem describe_product(std::string_view operation, const ConstView& c, const ConstView& a,
                         const ConstView& b, const Options& options, const HookForms& lambdas = {});

void validate(const Problem& problem, std::string_view operation);

/// MATMUX_BATCH_INVARIANT=1.
bool is_always_batch_invariant();

/// Whether rows are contiguous, do not overlap, and start at multiples of `bytes`.
bool has_rows_aligned_to(const ConstView& view, std::int64_t bytes);

/// Whether views of one shape hold each element at one address.
inline bool is_same(const ConstView& x, const ConstView& y) {
  return x.data == y.data && x.type == y.type && (x.rows == 1 || x.row_stride == y.row_stride) &&
         (x.cols == 1 || x.col_stride == y.col_stride) && x.batch == y.batch &&
         (x.batch == 1 || x.batch_stride == y.batch_stride);
}

/// Calls `visit(name, view)` on each matrix in the options.
template <class Visit>
void for_each_view(const Options& options, const Visit& visit) {
  if (options.scale_a.tensor) visit("scale_a", *options.scale_a.tensor);
  if (options.scale_b.tensor) visit("scale_b", *options.scale_b.tensor);
  if (options.out_scale.tensor) visit("out_scale", *options.out_scale.tensor);
  if (options.bias) visit("bias", *options.bias);
  if (options.residual) visit("residual", *options.residual);
  if (options.offsets) visit("offsets", words_of(*options.offsets));
  if (options.counts) visit("counts", words_of(*options.counts));
  for (const NamedView& buffer : options.buffers) visit(buffer.name, buffer.view);
}

enum class ScaleForm { tensor, line, block };

/// A line is a token of a, or a channel of b. Where two forms have one shape they mean the same.
ScaleForm form_of_scale_a(const Scale& scale, const ConstView& a);
ScaleForm form_of_scale_b(const Scale& scale, const ConstView& b);

}  // namespace matmux
