#include "matmux/problem.hpp"

#include <cmath>

#include "plan/overlap.hpp"
#include "plan/validate.hpp"
#include "support/fail.hpp"

namespace matmux {
namespace {

constexpr std::int64_t kLineAlignment = 16;
constexpr std::int64_t kLargestAlignedPitch = std::int64_t{1} << 39;  // TMA takes strides below 2^40
constexpr double kLargestSpan = 0x1p60;

/// `lines` has its lines as rows. A stride along an extent of 1 means nothing.
Layout layout_of(const ConstView& lines) {
  if (lines.empty()) return Layout::aligned;
  if (lines.cols > 1 && lines.col_stride != 1) return Layout::strided;
  if (reinterpret_cast<std::uintptr_t>(lines.data) % kLineAlignment != 0) return Layout::contiguous;
  if (lines.rows == 1) return Layout::aligned;
  const std::int64_t pitch = lines.row_stride * size_of(lines.type);
  const bool regular =
      lines.row_stride >= lines.cols && pitch % kLineAlignment == 0 && pitch <= kLargestAlignedPitch;
  return regular ? Layout::aligned : Layout::contiguous;
}

void refuse_overlap(const ConstView& c, const ConstView& input, std::string_view name) {
  if (!c.empty() && !input.empty() && may_overlap(c, input)) {
    fail(ErrorKind::argument,
         "matmul: c must not overlap {0}, but c is ({1},{2}) at {3} and {0} is ({4},{5}) at {6}", name,
         c.rows, c.cols, c.data, input.rows, input.cols, input.data);
  }
}

void validate(const Scale& scale, const ConstView& c, std::string_view name) {
  if (!scale.tensor) return;
  const ConstView& stored = *scale.tensor;
  if (stored.rows != 1 || stored.cols != 1) {
    fail(ErrorKind::argument, "matmul: {} must be one number, but its shape is ({},{})", name, stored.rows,
         stored.cols);
  }
  if (stored.type != DType::f32) {
    fail(ErrorKind::type, "matmul: {} must be f32, but it is {}", name, name_of(stored.type));
  }
  validate(stored, "matmul", name);
  refuse_overlap(c, stored, name);
}

}  // namespace

void validate(const ConstView& view, std::string_view operation, std::string_view name) {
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
  if ((reach(view.rows, view.row_stride) + reach(view.cols, view.col_stride)) * double(size_of(view.type)) >
      kLargestSpan) {
    fail(ErrorKind::argument, "{}: {} must span less than 2^60 bytes, but it is ({},{}) with strides ({},{})",
         operation, name, view.rows, view.cols, view.row_stride, view.col_stride);
  }
}

void validate(const Problem& p, std::string_view operation) {
  if (std::min({p.m, p.n, p.k}) < 0 || std::max({p.m, p.n, p.k}) > kMaxExtent) {
    fail(ErrorKind::argument, "{}: extents must be from 0 to {}, but (M,N,K) is ({},{},{})", operation,
         kMaxExtent, p.m, p.n, p.k);
  }
  if (p.a.type != p.b.type && !(is_fp8(p.a.type) && is_fp8(p.b.type))) {
    fail(ErrorKind::type, "{}: a and b must have one type, or both be FP8, but a is {} and b is {}",
         operation, name_of(p.a.type), name_of(p.b.type));
  }
  if (is_fp8(p.c.type)) {
    fail(ErrorKind::type, "{}: c must be bf16, f16 or f32, but it is {}", operation, name_of(p.c.type));
  }
  if (p.split_k && *p.split_k < 1) {
    fail(ErrorKind::argument, "{}: split_k must be at least 1, but it is {}", operation, *p.split_k);
  }
}

Problem Problem::packed(std::int64_t m, std::int64_t n, std::int64_t k, DType input, DType output) {
  Problem problem{.m = m, .n = n, .k = k, .a = {input}, .b = {input}, .c = {output}};
  validate(problem, "plan");
  problem.a.layout = layout_of({nullptr, input, m, k});
  problem.b.layout = layout_of({nullptr, input, n, k});
  problem.c.layout = layout_of({nullptr, output, m, n});
  return problem;
}

Problem Problem::of(const ConstView& c, const ConstView& a, const ConstView& b, const Options& options) {
  validate(a, "matmul", "a");
  validate(b, "matmul", "b");
  validate(c, "matmul", "c");
  if (a.cols != b.rows) {
    fail(ErrorKind::argument, "matmul: a's columns must match b's rows, but a is ({},{}) and b is ({},{}){}",
         a.rows, a.cols, b.rows, b.cols,
         a.cols == b.cols ? "; a weight stored (N,K) is passed as b.transposed()" : "");
  }
  if (c.rows != a.rows || c.cols != b.cols) {
    fail(ErrorKind::argument,
         "matmul: c must be ({},{}), as a is ({},{}) and b is ({},{}), but it is ({},{})", a.rows, b.cols,
         a.rows, a.cols, b.rows, b.cols, c.rows, c.cols);
  }
  if (!c.empty() && overlaps_itself(c)) {
    fail(ErrorKind::argument,
         "matmul: c's elements must not share memory, but it is ({},{}) with strides ({},{})", c.rows, c.cols,
         c.row_stride, c.col_stride);
  }
  refuse_overlap(c, a, "a");
  refuse_overlap(c, b, "b");
  validate(options.scale_a, c, "scale_a");
  validate(options.scale_b, c, "scale_b");

  const Problem problem{.m = a.rows,
                        .n = b.cols,
                        .k = a.cols,
                        .a = {a.type, layout_of(a)},
                        .b = {b.type, layout_of(b.transposed())},
                        .c = {c.type, layout_of(c)},
                        .split_k = options.split_k,
                        .config = options.config};
  validate(problem, "matmul");
  return problem;
}

std::string describe(const Problem& p) {
  return fmt::format("(M,N,K) = ({},{},{}), {} x {} -> {}", p.m, p.n, p.k, name_of(p.a.type),
                     name_of(p.b.type), name_of(p.c.type));
}

}  // namespace matmux
