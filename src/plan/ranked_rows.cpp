#include "plan/ranked_rows.hpp"

#include <algorithm>
#include <bit>

#include "plan/groups.hpp"

namespace matmux {

std::int64_t ranked_rows(const Problem& p) {
  if (p.m <= kMostExactRows) return p.m;
  const auto step = std::int64_t(shares_rows(p) ? std::bit_floor(std::uint64_t(p.m - 1)) / 16 : 8);
  return std::min(round_up(p.m, step), kMaxExtent);
}

std::vector<std::int64_t> ends_of_runs(const Problem& problem, const TuningTable& table) {
  std::vector<std::int64_t> ends{problem.m};
  Problem next = problem;
  for (next.m = 1; next.m < problem.m; next.m = ends.back() + 1) ends.push_back(ranked_rows(next));
  for (const TuningRow& row : table.rows) {
    if (row.n == problem.n && row.k == problem.k) ends.insert(ends.end(), {row.m_min - 1, row.m_max});
  }
  std::erase_if(ends, [&](std::int64_t m) { return m < 1 || m > problem.m; });
  std::ranges::sort(ends);
  ends.erase(std::unique(ends.begin(), ends.end()), ends.end());
  return ends;
}

}  // namespace matmux
