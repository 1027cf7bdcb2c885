#include "plan/passes.hpp"

#include <algorithm>
#include <climits>

#include "plan/groups.hpp"

namespace matmux {
namespace {

constexpr std::int64_t kScratchAlignment = 256;
constexpr std::int64_t kFewestKTilesPerSplit = 2;
constexpr double kPassUs = 4;  // a launch, and borrowing the memory

bool repacks(const Config& config, const Operand& operand) {
  return config.repack && operand.layout != Layout::k_major;
}

/// Saturates far above any limit, and far below overflow.
std::int64_t rounded_bytes(double bytes) {
  return round_up(static_cast<std::int64_t>(std::min(bytes, 0x1p60)), kScratchAlignment);
}

}  // namespace

std::int64_t split_count(std::int64_t k_tiles, std::int64_t most) {
  return k_tiles <= 1 ? 1 : ceil_div(k_tiles, ceil_div(k_tiles, std::max<std::int64_t>(most, 1)));
}

Problem kernel_problem(const Config& config, const Problem& problem) {
  Problem seen = problem;
  if (config.repack) seen.a.layout = seen.b.layout = Layout::k_major;
  if (config.planes > 0) {
    seen.ops = {.out = problem.mainloop().sum_type(), .vectorized = problem.n % 4 == 0};
    seen.c_is_aligned = seen.ops.vectorized;
    seen.hooks = {};
  }
  return seen;
}

std::int64_t list_bytes(const Config& config, const Problem& p) {
  return rounded_bytes(double(TileList::bytes_for(most_tile_rows(p, cluster_rows(config.tiling)))));
}

Scratch scratch_for(const Config& config, const Problem& p) {
  const std::int64_t pitch = round_up(p.k, 128 / size_of(p.b.packing.is_packed() ? p.a.type : p.b.type));
  const auto bytes = [&](const Operand& operand, std::int64_t lines) {
    return repacks(config, operand) ? rounded_bytes(double(lines) * double(pitch) * size_of(operand.type))
                                    : 0;
  };
  const bool lists_itself = p.grouping == Grouping::counts || p.grouping == Grouping::offsets;
  return {.line_pitch = pitch,
          .a_bytes =
              bytes(p.a, p.grouping == Grouping::gathered ? p.m / std::max<std::int64_t>(p.top_k, 1) : p.m),
          .b_bytes = bytes(p.b, p.n),
          .plane_bytes = rounded_bytes(4.0 * config.planes * double(p.m) * double(p.n)),
          .list_bytes = lists_itself ? list_bytes(config, p) : 0};
}

double passes_us(const Config& config, const Problem& problem, const Device& device) {
  constexpr double efficiency = 0.6;
  const Scratch scratch = scratch_for(config, problem);
  double us = 0;
  for (const std::int64_t bytes : {scratch.a_bytes, scratch.b_bytes, scratch.plane_bytes}) {
    if (bytes > 0) us += kPassUs + 2 * double(bytes) / (memory_bytes_per_us(device) * efficiency);
  }
  return us + 0.05 * config.planes;  // a thread adds its planes one after another
}

std::optional<Config> with_planes(Config config, const Problem& problem, const Device& device) {
  const FamilyRules& rules = rules_of(config.family);
  if (rules.k_tile == nullptr || problem.grouping != Grouping::none || problem.batch_invariant)
    return std::nullopt;
  const Tiling& t = config.tiling;
  const std::int64_t k_tiles = ceil_div(problem.k, rules.k_tile(t, problem));
  // Counted in whole tiles: a kernel that narrows its tiles to fill the device does better with deep ones.
  const std::int64_t tiles = ceil_div(problem.m, t.m) * ceil_div(problem.n, t.n);
  const std::int64_t most_splits = std::min<std::int64_t>(
      {std::int64_t{device.units} * rules.blocks_per_unit / std::max<std::int64_t>(tiles, 1),
       k_tiles / kFewestKTilesPerSplit, problem.split_k.value_or(INT_MAX)});
  const std::int64_t splits = split_count(k_tiles, most_splits / t.split_k * t.split_k);
  if (splits % t.split_k != 0 || splits / t.split_k < 2) return std::nullopt;
  config.planes = static_cast<int>(splits / t.split_k);
  return config;
}

}  // namespace matmux
