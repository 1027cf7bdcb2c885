#include "plan/overlap.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>

namespace matmux {
namespace {

/// The bytes of a view, as runs of `run` bytes that start `pitch` apart, from `begin` to `end`.
struct Footprint {
  std::int64_t begin, end, run, pitch;

  explicit Footprint(const ConstView& view) {
    const std::int64_t size = size_of(view.type);
    const std::int64_t down = (view.rows - 1) * view.row_stride * size;
    const std::int64_t across = (view.cols - 1) * view.col_stride * size;
    const auto origin = static_cast<std::int64_t>(reinterpret_cast<std::intptr_t>(view.data));
    begin = origin + std::min<std::int64_t>(down, 0) + std::min<std::int64_t>(across, 0);
    end = begin + std::abs(down) + std::abs(across) + size;

    const std::int64_t row_step = view.rows > 1 ? std::abs(view.row_stride) : 0;
    const std::int64_t col_step = view.cols > 1 ? std::abs(view.col_stride) : 0;
    const std::int64_t inner = std::abs(row_step > col_step ? across : down);
    const bool one_run = inner == 0 && std::max(row_step, col_step) <= 1;
    run = one_run ? end - begin : inner + size;
    pitch = one_run ? 0 : std::max(row_step, col_step) * size;
  }
};

/// A matrix that covers at least the same bytes.
ConstView as_one_matrix(const ConstView& view) {
  if (view.is_packed()) return {view.data, DType::i8, 1, view.batch * view.batch_stride};
  if (view.batch == 1) return view;
  const Footprint first(view);
  return {reinterpret_cast<const void*>(first.begin), DType::i8, view.batch, first.end - first.begin,
          view.batch_stride * size_of(view.type)};
}

/// Of a batch, it is asked that each axis steps over all that the axes with shorter strides span.
bool batch_overlaps_itself(const ConstView& view) {
  std::array<std::pair<std::int64_t, std::int64_t>, 3> axes{{{std::abs(view.batch_stride), view.batch},
                                                             {std::abs(view.row_stride), view.rows},
                                                             {std::abs(view.col_stride), view.cols}}};
  std::ranges::sort(axes);
  std::int64_t span = 0;
  for (const auto& [stride, extent] : axes) {
    if (extent > 1 && stride <= span) return true;
    span += stride * (extent - 1);
  }
  return false;
}

}  // namespace

bool overlaps_itself(const ConstView& view) {
  if (view.batch > 1) return batch_overlaps_itself(view);
  if ((view.rows > 1 && view.row_stride == 0) || (view.cols > 1 && view.col_stride == 0)) return true;
  if (view.rows == 1 || view.cols == 1) return false;
  // The shortest way down that equals a way across.
  const std::int64_t common = std::gcd(view.row_stride, view.col_stride);
  return std::abs(view.col_stride) / common < view.rows && std::abs(view.row_stride) / common < view.cols;
}

bool may_overlap(const ConstView& x, const ConstView& y) {
  const Footprint first(as_one_matrix(x));
  const Footprint second(as_one_matrix(y));
  if (first.end <= second.begin || second.end <= first.begin) return false;
  const std::int64_t period = std::gcd(first.pitch, second.pitch);
  if (period == 0) return true;
  const std::int64_t shift = ((second.begin - first.begin) % period + period) % period;
  return shift < first.run || shift + second.run > period;
}

}  // namespace matmux
