// The scales and the bias that a staged store needs, looked up along the sides of the matrix instruction.
#pragma once

#include "matmux/device/sm90_sm100/tile_scheduler.cuh"

namespace matmux::sm90_sm100 {

/// What the line at `offset` in a tile gives the epilogue: a row of c its scale, and a column its scale and
/// bias. `half` is 1 for an up. Lines beyond the tile's bounds repeat the last one.
template <bool kIsColumnOfC, class AnyEpilogue>
MATMUX_DEVICE typename AnyEpilogue::Column inputs_of_line(const AnyEpilogue& epilogue, const Tile& tile,
                                                          int offset, int half = 0) {
  if constexpr (!kIsColumnOfC)
    return {epilogue.row_scale(min(tile.m + offset, tile.m_end - 1), tile.group), 0};
  return epilogue.column(min(tile.n + offset, tile.n_end - 1) + half * tile.n_end, tile.group);
}

/// A thread holds few rows of the accumulator but many columns. Where the columns' inputs differ, the threads
/// fetch them together, into a table in shared memory.
template <bool kSwap, class AnyEpilogue>
MATMUX_DEVICE bool needs_column_table(const AnyEpilogue& epilogue) {
  const EpilogueOps ops = epilogue.ops();
  return AnyEpilogue::specialization != Specialization::full ||
         (kSwap ? ops.token_scale : ops.channel_scale || ops.has_bias);
}

}  // namespace matmux::sm90_sm100
