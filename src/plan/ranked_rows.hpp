// The cost model ranks configs on a rounded M. So the plans for thousands of sizes are known from a few.
#pragma once

#include <vector>

#include "matmux/tuning.hpp"

namespace matmux {

/// Up to here, every M is ranked by itself.
constexpr std::int64_t kMostExactRows = 256;

/// M, rounded up to a multiple of 8, as every tile's height is. Rows that groups share out are rounded to
/// five significant bits, since their tiles are only estimated.
std::int64_t ranked_rows(const Problem& problem);

/// Cuts M from 1 to `problem.m` into runs that get the same config, and returns the last M of each, in rising
/// order.
std::vector<std::int64_t> ends_of_runs(const Problem& problem, const TuningTable& table);

}  // namespace matmux
