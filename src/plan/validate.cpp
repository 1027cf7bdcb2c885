#include "plan/validate.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "matmux/pack.hpp"
#include "plan/groups.hpp"
#include "plan/overlap.hpp"
#include "support/fail.hpp"

namespace matmux {
namespace {

constexpr std::int64_t kLargestAlignedPitch = std::int64_t{1} << 39;  // TMA takes strides below 2^40
constexpr double kLargestSpan = 0x1p60;

using Shape = std::pair<std::int64_t, std::int64_t>;

ScaleForm form_of(const Scale& scale, std::string_view name, Shape per_line, std::string_view line,
                  Shape per_block, std::string_view block) {
  if (!scale.tensor) return ScaleForm::tensor;
  const Shape shape{scale.tensor->rows, scale.tensor->cols};
  // One number for each matrix of a batch is read as a line's is, with a stride of zero.
  if (shape == Shape{1, 1}) return scale.tensor->batch > 1 ? ScaleForm::line : ScaleForm::tensor;
  if (shape == per_line) return ScaleForm::line;
  if (shape == per_block) return ScaleForm::block;
  fail(ErrorKind::argument,
       "matmul: {} must be one number, ({},{}) per {} or ({},{}) per {}, but it is ({},{})", name,
       per_line.first, per_line.second, line, per_block.first, per_block.second, block, shape.first,
       shape.second);
}

void validate_plain(const Problem& p, std::string_view operation) {
  const bool is_weight_only = size_of(p.a.type) == 2 && size_of(p.b.type) == 1;
  if (p.a.type == DType::i32 ||
      (p.a.type != p.b.type && !(is_fp8(p.a.type) && is_fp8(p.b.type)) && !is_weight_only)) {
    fail(ErrorKind::type,
         "{}: a and b must both be FP8, or have one type of bf16, f16, f32 and i8, or be a 16-bit a with an "
         "8-bit b, but a is {} and b is {}",
         operation, name_of(p.a.type), name_of(p.b.type));
  }
}

void validate_packed(const Problem& p, std::string_view operation) {
  const Packing& packing = p.b.packing;
  const DType a = p.a.type;
  if (packing.format == Format::lossless && a != DType::bf16)
    fail(ErrorKind::type, "{}: a lossless weight takes a in bf16, but a is {}", operation, name_of(a));
  const bool is_fp8_by_int4 =
      a == DType::e4m3 && packing.format == Format::int4 && packing.scale_depth == kUnitDepth;
  if (a != DType::bf16 && a != DType::f16 && a != DType::f32 && !is_fp8_by_int4) {
    fail(ErrorKind::type,
         "{}: a packed weight takes a in bf16, f16 or f32, or in e4m3 if it is int4 in groups of 128, but a "
         "is {} and b is {} in groups of {}",
         operation, name_of(a), name_of(packing.format), packing.scale_depth);
  }
}

void validate_types(const Problem& p, std::string_view operation) {
  p.b.packing.is_packed() ? validate_packed(p, operation) : validate_plain(p, operation);
  if (p.ops.out == DType::i8 || (p.ops.out == DType::i32 && p.a.type != DType::i8)) {
    fail(ErrorKind::type, "{}: c must be a floating-point type, or i32 for i8 inputs, but it is {} for {}",
         operation, name_of(p.ops.out), name_of(p.a.type));
  }
  const bool has_float_ops = p.ops != EpilogueOps{.out = p.ops.out, .vectorized = p.ops.vectorized} ||
                             p.block_scaled() || p.hooks.has_map || p.hooks.has_sink;
  if (p.ops.out == DType::i32 && has_float_ops) {
    fail(
        ErrorKind::type,
        "{}: an i32 c never passes through a float, so it takes no scale, bias, residual, activation or hook",
        operation);
  }
}

void validate_groups(const Problem& p, std::string_view operation) {
  constexpr int smallest_tile = 8;
  if (std::min(p.groups, p.batch) < 0 || std::max(p.groups, p.batch) > kMaxExtent ||
      double(most_tile_rows(p, smallest_tile)) * double(ceil_div(p.n, smallest_tile)) > double(kMaxExtent)) {
    fail(ErrorKind::argument,
         "{}: all the groups together may have {} tiles of {} by {}, but there are {} groups and (M,N) is "
         "({},{})",
         operation, kMaxExtent, smallest_tile, smallest_tile, p.groups, p.m, p.n);
  }
  if (p.hooks.are_compiled || ((p.hooks.has_map || p.hooks.has_sink) && p.grouping != Grouping::offsets)) {
    fail(ErrorKind::argument, "{}: a batch takes no hooks, and offsets take them only as source text",
         operation);
  }
}

}  // namespace

void require_addressable(std::string_view operation, std::string_view name, const Indices& indices) {
  if (indices.is_64_bit && reinterpret_cast<std::uintptr_t>(indices.data) % 8 != 0)
    fail(ErrorKind::argument, "{}: {} must be aligned to its 8-byte elements, but it is at {}", operation,
         name, indices.data);
  Argument{operation, name, words_of(indices)}.require_addressable();
}

void Argument::require_addressable(Takes takes) const {
  if (takes == Takes::matrix) require_batch(1);
  if (view.batch < 0 || view.batch > kMaxExtent)
    fail(ErrorKind::argument, "{}: a batch must have from 0 to {} matrices, but {} has {}", operation,
         kMaxExtent, name, view.batch);
  if (view.is_packed()) {
    if (takes != Takes::batch_or_packed)
      fail(ErrorKind::type, "{}: {} cannot be a packed weight", operation, name);
    const ConstView lines = view.col_stride == 1 ? view : view.transposed();
    if (lines.rows != view.packed.n || lines.cols != view.packed.k ||
        reinterpret_cast<std::uintptr_t>(view.data) % 16 != 0) {
      fail(ErrorKind::argument,
           "{}: a packed weight must be whole, and aligned to 16 bytes, but {} is ({},{}) of ({},{}), at {}",
           operation, name, lines.rows, lines.cols, view.packed.n, view.packed.k, view.data);
    }
  }
  if (std::min(view.rows, view.cols) < 0 || std::max(view.rows, view.cols) > kMaxExtent) {
    fail(ErrorKind::argument, "{}: extents must be from 0 to {}, but {} is ({},{})", operation, kMaxExtent,
         name, view.rows, view.cols);
  }
  if (view.empty()) return;
  if (view.data == nullptr) {
    fail(ErrorKind::argument, "{}: {} is ({},{}), but its data pointer is null", operation, name, view.rows,
         view.cols);
  }
  if (reinterpret_cast<std::uintptr_t>(view.data) % size_of(view.type) != 0) {
    fail(ErrorKind::argument, "{}: {} must be aligned to its {}-byte elements, but it is at {}", operation,
         name, size_of(view.type), view.data);
  }
  const auto reach = [](std::int64_t extent, std::int64_t stride) {
    return double(extent - 1) * std::abs(double(stride));
  };
  if ((reach(view.rows, view.row_stride) + reach(view.cols, view.col_stride) +
       reach(view.batch, view.batch_stride)) *
          size_of(view.type) >
      kLargestSpan) {
    fail(ErrorKind::argument, "{}: {} must span less than 2^60 bytes, but it is ({},{}) with strides ({},{})",
         operation, name, view.rows, view.cols, view.row_stride, view.col_stride);
  }
}

void Argument::require_batch(std::int64_t batch) const {
  if (view.batch != batch)
    fail(ErrorKind::argument, "{}: {} must be a batch of {}, but it has {} matrices", operation, name, batch,
         view.batch);
}

void Argument::require_batch_or_one(std::int64_t batch) const {
  if (view.batch != 1) require_batch(batch);
}

void Argument::require_shape(std::int64_t rows, std::int64_t cols) const {
  if (view.rows != rows || view.cols != cols) {
    fail(ErrorKind::argument, "{}: {} must be ({},{}), but it is ({},{})", operation, name, rows, cols,
         view.rows, view.cols);
  }
}

void Argument::require_type(std::initializer_list<DType> allowed) const {
  if (std::ranges::contains(allowed, view.type)) return;
  std::vector<std::string_view> names(allowed.size());
  std::transform(allowed.begin(), allowed.end(), names.begin(), [](DType type) { return name_of(type); });
  fail(ErrorKind::type, "{}: {} must be {}, but it is {}", operation, name, fmt::join(names, " or "),
       name_of(view.type));
}

void Argument::require_distinct_elements() const {
  if (!view.empty() && overlaps_itself(view)) {
    fail(ErrorKind::argument,
         "{}: {}'s elements must not share memory, but it is ({},{}) with strides ({},{})", operation, name,
         view.rows, view.cols, view.row_stride, view.col_stride);
  }
}

void Argument::require_apart_from(const Argument& other) const {
  if (!view.empty() && !other.view.empty() && may_overlap(view, other.view)) {
    fail(ErrorKind::argument,
         "{0}: {1} must not overlap {2}, but {1} is ({3},{4}) at {5} and {2} is ({6},{7}) at {8}", operation,
         name, other.name, view.rows, view.cols, view.data, other.view.rows, other.view.cols,
         other.view.data);
  }
}

void validate(const Problem& p, std::string_view operation) {
  if (std::min({p.m, p.n, p.k}) < 0 || std::max({p.m, p.n, p.k}) > kMaxExtent) {
    fail(ErrorKind::argument, "{}: extents must be from 0 to {}, but (M,N,K) is ({},{},{})", operation,
         kMaxExtent, p.m, p.n, p.k);
  }
  validate_types(p, operation);
  if (p.mainloop().sums_integers() && p.k > kMaxIntegerK) {
    fail(ErrorKind::argument, "{}: an i8 sum could overflow INT32 beyond K = {}, but K is {}", operation,
         kMaxIntegerK, p.k);
  }
  if (p.is_gated() && p.n % 2 != 0) {
    fail(ErrorKind::argument, "{}: {} needs an even N, for the gates and the ups, but N is {}", operation,
         name_of(p.ops.activation), p.n);
  }
  if (!p.is_gated() && (p.ops.has_limit || p.ops.interleaved)) {
    fail(ErrorKind::argument, "{}: {} goes with a gated activation, but the activation is {}", operation,
         p.ops.has_limit ? "limit" : "interleaved", name_of(p.ops.activation));
  }
  if (p.grouping != Grouping::none) validate_groups(p, operation);
  if (p.split_k && *p.split_k < 1)
    fail(ErrorKind::argument, "{}: split_k must be at least 1, but it is {}", operation, *p.split_k);
}

bool has_rows_aligned_to(const ConstView& view, std::int64_t bytes) {
  if (view.empty()) return true;
  // A stride along an extent of 1 means nothing.
  if ((view.cols > 1 && view.col_stride != 1) || reinterpret_cast<std::uintptr_t>(view.data) % bytes != 0)
    return false;
  const std::int64_t batch_pitch = view.batch > 1 ? view.batch_stride * size_of(view.type) : 0;
  if (batch_pitch < 0 || batch_pitch % bytes != 0 || batch_pitch > kLargestAlignedPitch) return false;
  if (view.rows == 1) return true;
  const std::int64_t pitch = view.row_stride * size_of(view.type);
  return view.row_stride >= view.cols && pitch % bytes == 0 && pitch <= kLargestAlignedPitch;
}

ScaleForm form_of_scale_a(const Scale& scale, const ConstView& a) {
  return form_of(scale, "scale_a", {a.rows, 1}, "token", {a.rows, ceil_div(a.cols, kScaleBlock)}, "group");
}

ScaleForm form_of_scale_b(const Scale& scale, const ConstView& b) {
  return form_of(scale, "scale_b", {1, b.cols}, "channel",
                 {ceil_div(b.rows, kScaleBlock), ceil_div(b.cols, kScaleBlock)}, "block");
}

}  // namespace matmux
