#include "plan/groups.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <utility>

namespace matmux {
namespace {

/// `counts` gives room for the worst case, and far fewer rows are usually there.
constexpr std::int64_t kMostLikelyCount = 256;

std::int64_t likely_matrix_rows(const Problem& p) {
  return p.grouping == Grouping::counts ? std::min(p.m, kMostLikelyCount) : p.m;
}

/// The mean number of tiles in a group whose rows have a Poisson distribution.
double poisson_tiles(double mean, int tile_rows) {
  const double deviation = std::sqrt(mean);
  if (deviation > tile_rows) return mean / tile_rows + 0.5;
  // The first tile is there unless the group is empty. For the rest, a normal distribution is close enough.
  const double certain = std::max(std::floor((mean - 5 * deviation) / tile_rows), 0.0);
  double tiles = 1 - std::exp(-mean) + certain;
  for (int i = 1; i <= 12; ++i)
    tiles += std::erfc(((certain + i) * tile_rows + 0.5 - mean) / (deviation * std::numbers::sqrt2)) / 2;
  return tiles;
}

}  // namespace

std::int64_t most_tile_rows(const Problem& p, int tile_rows) {
  if (!shares_rows(p)) return p.batch * ceil_div(p.m, tile_rows);
  const std::int64_t groups = std::min(p.groups, p.m);
  return groups + (p.m - groups) / tile_rows;
}

double likely_tile_rows(const Problem& p, int tile_rows) {
  if (!shares_rows(p)) return double(p.batch * ceil_div(likely_matrix_rows(p), tile_rows));
  // Routers balance their experts only roughly. A fifth of the groups are taken to be busy, and a fifth idle.
  const double mean = double(p.m) / double(p.groups);
  const double tiles = 0.6 * poisson_tiles(mean, tile_rows) + 0.2 * poisson_tiles(1.25 * mean, tile_rows) +
                       0.2 * poisson_tiles(0.75 * mean, tile_rows);
  return std::clamp(double(p.groups) * tiles, 1.0,
                    double(std::max<std::int64_t>(most_tile_rows(p, tile_rows), 1)));
}

double likely_rows(const Problem& p) { return double(p.batch * likely_matrix_rows(p)); }

double likely_matrices(const Problem& p) {
  if (shares_rows(p)) return likely_tile_rows(p, 1 << 30);
  return double(p.grouping == Grouping::summed_pairs ? p.batch * p.top_k : p.batch);
}

std::string_view name_of(Grouping grouping) {
  constexpr std::array names{"none",   "batched",  "counts", "offsets",
                             "sorted", "gathered", "pairs",  "summed_pairs"};
  return names.at(std::to_underlying(grouping));
}

}  // namespace matmux
