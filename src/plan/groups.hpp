// What the planner can say of a grouped product, whose sizes it may never see.
#pragma once

#include "matmux/problem.hpp"

namespace matmux {

inline bool is_empty(const Problem& p) { return p.m == 0 || p.n == 0 || p.groups == 0 || p.batch == 0; }

/// Whether m counts the rows of all groups together.
inline bool shares_rows(const Problem& p) { return lists_tiles(p.grouping) && !batches_rows(p.grouping); }

/// The rows of a tile that a whole cluster takes.
inline int cluster_rows(const Tiling& t) { return t.m * t.cluster_m; }

/// How many rows of tiles all the groups have together: at most, and on average.
std::int64_t most_tile_rows(const Problem& p, int tile_rows);
double likely_tile_rows(const Problem& p, int tile_rows);

/// The rows of c that are written, and the matrices of b that are read for them.
double likely_rows(const Problem& p);
double likely_matrices(const Problem& p);

/// The rows of a group that is not empty.
inline double likely_group_rows(const Problem& p) {
  return goes_by_pairs(p.grouping) ? 1 : likely_rows(p) / likely_matrices(p);
}

/// What a tuning table's m counts.
inline std::int64_t tuned_m(const Problem& p) { return goes_by_pairs(p.grouping) ? p.batch : p.m; }

std::string_view name_of(Grouping grouping);

}  // namespace matmux
