#include <algorithm>

#include "plan/validate.hpp"
#include "support/parallel.hpp"

namespace matmux {
namespace {

/// Blocks keep both sides in cache when one of them is transposed.
constexpr std::int64_t kBlockRows = 16;
constexpr std::int64_t kBlockCols = 512;

template <class To, class From>
void convert_block(const View to, const ConstView from, float factor) {
  for (std::int64_t row = 0; row < to.rows; ++row) {
    auto* out = static_cast<To*>(to.address(row, 0));
    const auto* in = static_cast<const From*>(from.address(row, 0));
    if constexpr (std::is_same_v<To, From>) {
      if (factor == 1) {
        for (std::int64_t col = 0; col < to.cols; ++col) out[col * to.col_stride] = in[col * from.col_stride];
        continue;
      }
    }
    for (std::int64_t col = 0; col < to.cols; ++col) {
      out[col * to.col_stride] = from_float<To>(to_float(in[col * from.col_stride]) * factor);
    }
  }
}

}  // namespace

void convert(const View& to, const ConstView& from, float factor) {
  const Argument destination{"convert", "the destination", to};
  const Argument source{"convert", "the source", from};
  destination.require_addressable();
  source.require_addressable();
  destination.require_shape(from.rows, from.cols);
  destination.require_distinct_elements();
  destination.require_apart_from(source);
  if (to.empty()) return;

  const auto block = with_element_type(to.type, [&](auto out) {
    return with_element_type(from.type, [](auto in) { return &convert_block<decltype(out), decltype(in)>; });
  });
  const std::int64_t across = ceil_div(to.cols, kBlockCols);
  const auto run_block = [&](std::int64_t index) {
    const std::int64_t row = index / across * kBlockRows;
    const std::int64_t col = index % across * kBlockCols;
    const std::int64_t rows = std::min(kBlockRows, to.rows - row);
    const std::int64_t cols = std::min(kBlockCols, to.cols - col);
    block(to.block(row, col, rows, cols), from.block(row, col, rows, cols), factor);
  };
  parallel_for(ceil_div(to.rows, kBlockRows) * across, run_block, to.rows * to.cols > 1 << 16);
}

}  // namespace matmux
