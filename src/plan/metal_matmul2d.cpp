#include <algorithm>

#include "matmux/device/metal/params.hpp"
#include "plan/family.hpp"

namespace matmux {
namespace {

// matmul2d wants multiples of 16.
constexpr Tiling kTilings[] = {{.m = 64, .n = 64, .k = m5::kStepBytes},
                               {.m = 16, .n = 64, .k = m5::kStepBytes}};

/// Threadgroups that keep one GPU core busy.
constexpr int kBlocksPerCore = 4;

bool is_wide_float(DType type) { return type == DType::f16 || type == DType::bf16 || type == DType::f32; }

std::int64_t k_tile(const Tiling& t, const Problem& p) { return t.k / size_of(p.a.type); }

std::string_view refusal(const Tiling& t, const Problem& p) {
  if (std::find(std::begin(kTilings), std::end(kTilings), t) == std::end(kTilings))
    return "the family's tiles are 64x64x128 and 16x64x128, with no options";
  if (!is_wide_float(p.a.type)) return "Metal multiplies only f16, bf16 and f32";
  return is_wide_float(p.ops.out) ? "" : "Metal writes only f16, bf16 and f32";
}

Schedule schedule(const Config& config, const Problem& p, const Device& /*device*/) {
  const Tiling& t = config.tiling;
  return {.blocks = ceil_div(p.m, t.m) * ceil_div(p.c_cols(), t.n) * std::max(config.planes, 1),
          .threads = m5::kThreads,
          .shared_bytes = m5::threadgroup_bytes(t.m, t.n),
          .box_n = t.n,
          .split_depth = split_depth(config, k_tile(t, p), p)};
}

/// These rates are assumed, not fitted: they serve only to rank the tiles and the splits. A step takes the
/// longer of its arithmetic and its loads, and no less than the latency that its core cannot hide.
double estimate_us(const Config& config, const Schedule& schedule, const Problem& p, const Device& device) {
  constexpr double launch_us = 10;
  constexpr double latency_us = 0.8;
  constexpr double products_per_us = 700e3;
  constexpr double loaded_bytes_per_us = 60e3;
  const Tiling& t = config.tiling;
  const auto depth = double(k_tile(t, p));
  const double exact_penalty = p.a.type == DType::f32 && !p.tf32 ? 4 : 1;
  const double work_us =
      std::max(t.m * t.n * depth * exact_penalty / products_per_us, (t.m + t.n) * t.k / loaded_bytes_per_us);
  const auto waves = double(ceil_div(schedule.blocks, device.units));
  const double step_us = std::max(work_us, latency_us / std::clamp<double>(waves, 1, kBlocksPerCore));
  const double steps = double(schedule.split_depth) / depth * (p.is_gated() ? 2 : 1) + 2;
  return launch_us + waves * steps * step_us;
}

}  // namespace

FamilyRules metal_matmul2d_rules() {
  const auto runs_on = [](const Device& d) { return d.platform == Platform::metal && d.architecture >= 5; };
  return {.family = Family::metal_matmul2d,
          .name = "metal_matmul2d",
          .backend = "metal",
          .runs_on = runs_on,
          .features = {Feature::block_scales, Feature::gated},
          .catalogue = {std::begin(kTilings), std::end(kTilings)},
          .refusal = refusal,
          .blocks_per_unit = kBlocksPerCore,
          .k_tile = k_tile,
          .schedule = schedule,
          .estimate_us = estimate_us};
}

}  // namespace matmux
