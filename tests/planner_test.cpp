#include <fmt/format.h>

#include <random>
#include <set>

#include "matmux/device/common/tile_order.hpp"
#include "matmux/shortlist.hpp"
#include "plan/ranked_rows.hpp"
#include "tests/fixtures.hpp"
#include "timing/suite.hpp"
#include "tools/divisor_rule.hpp"
#include "tools/problem_form.hpp"

namespace matmux::test {
namespace {

Problem fp8(std::int64_t m, std::int64_t n, std::int64_t k) {
  return Problem::packed(m, n, k, DType::e4m3, DType::bf16);
}

/// Log-uniform, so that tiny and huge extents are both common.
std::int64_t any_extent(std::mt19937& random, double largest_log2) {
  return static_cast<std::int64_t>(std::exp2(std::uniform_real_distribution(0.0, largest_log2)(random)));
}

TEST(Planner, EveryTargetPlansTheSuiteOrSaysWhyNot) {
  const std::map<std::string_view, std::string_view> backends = {
      {"cpu", "cpu"},    {"a100", "sm80"},   {"h100", "sm90"},  {"h200", "sm90"},
      {"b200", "sm100"}, {"mi300x", "cdna"}, {"mi355x", "cdna"}};
  for (const Target& known : targets()) {
    if (!backends.contains(known.name)) {
      EXPECT_THAT(error_of([&] { plan(fp8(16, 4096, 4096), known.device); }),
                  HasSubstr("no kernel for " + known.device.name));
      continue;
    }
    for (const auto [n, k] : timing::kSuiteShapes) {
      for (const std::int64_t m : timing::kSuiteM) {
        EXPECT_EQ(backend_of(plan(fp8(m, n, k), known.device).config.family), backends.at(known.name));
      }
    }
  }
}

TEST(Planner, TablesCoverEveryMOfTheLlamaShapes) {
  for (const char* name : {"h100", "h200"}) {
    for (const auto [n, k] : timing::kSuiteShapes) {
      for (std::int64_t m = 1; m < 100000; m += 1 + m / 16) {
        ASSERT_EQ(plan(fp8(m, n, k), target(name)).source, PlanSource::table)
            << name << " " << describe(fp8(m, n, k));
      }
    }
    EXPECT_EQ(plan(fp8(16, 4104, 4096), target(name)).source, PlanSource::heuristic);
  }
}

TEST(Planner, BuiltInRowsNameCatalogueConfigs) {
  ASSERT_FALSE(TuningTable::built_in().rows.empty());
  std::vector<std::string> names;
  for (const Config& config : catalogue(target("h100"))) names.push_back(name_of(config));
  for (const TuningRow& row : TuningTable::built_in().rows) {
    const Config config = parse_config(row.config);
    EXPECT_EQ(std::ranges::count(names, name_of(Config{config.family, config.tiling})), 1) << row.config;
  }
}

TEST(Planner, EveryTypeOfTheSuiteHasRowsAndLittleScratch) {
  for (const char* card : {"h100", "h200"}) {
    for (const tools::ProblemForm& form : {tools::ProblemForm{.dtype = "e5m2", .scales = "token"},
                                           {.scales = "block"},
                                           {.dtype = "bf16"},
                                           {.dtype = "f16"},
                                           {.dtype = "i8"}}) {
      for (const Problem& problem : form.problems(
               tools::sizes_of(timing::kSuiteShapes, {timing::kSuiteM.begin(), timing::kSuiteM.end()}))) {
        const Plan chosen = plan(problem, target(card));
        ASSERT_EQ(chosen.source, PlanSource::table) << card << " " << describe(problem);
        ASSERT_LT(chosen.scratch.bytes(), 64 << 20) << card << " " << describe(problem);
      }
    }
  }
}

TEST(Planner, RowsWithAndWithoutBlockScalesStayApart) {
  Problem scaled = fp8(16, 512, 512);
  scaled.a.block_scaled = true;
  for (const bool has_blocks : {false, true}) {
    const TuningTable table{{{target("h100").name, "", has_blocks ? "E4M3-block" : "e4m3", 512, 512, 1, 16,
                              "sm90_skinny-16x64x512-swap"}}};
    EXPECT_EQ(plan(scaled, target("h100"), table).source == PlanSource::table, has_blocks);
    EXPECT_EQ(plan(fp8(16, 512, 512), target("h100"), table).source == PlanSource::table, !has_blocks);
  }
}

TEST(Planner, AnyProblemGetsALaunchablePlan) {
  std::mt19937 random(3);
  for (int round = 0; round < 3000; ++round) {
    const std::int64_t k = any_extent(random, 31) & (round % 2 == 0 ? ~15 : ~0);
    const EpilogueOps ops{.out = kFloatDTypes[round % 5],
                          .activation = round % 7 == 0 ? Activation::swiglu : Activation::none,
                          .has_residual = round % 3 == 0,
                          .residual = DType::bf16};
    Problem problem = Problem::packed(any_extent(random, 31), 2 * any_extent(random, 30), k,
                                      kFloatDTypes[round / 5 % 5], ops, round % 11 == 0);
    problem.b.block_scaled = round % 13 < 3;
    if (round % 5 == 0) problem.split_k = 1 + round % 4;
    const Plan chosen = plan(problem, target(round % 17 < 6 ? "b200" : "h100"));
    const Tiling& t = chosen.config.tiling;
    SCOPED_TRACE(describe(problem) + " " + name_of(chosen.config));
    ASSERT_GE(chosen.schedule.blocks, 1);
    ASSERT_LE(chosen.schedule.blocks, kMaxExtent);
    ASSERT_EQ(chosen.schedule.blocks % (std::int64_t{t.cluster_m} * t.cluster_n * t.split_k), 0);
    ASSERT_LE(chosen.schedule.shared_bytes, 227 * 1024);
    ASSERT_LE(chosen.schedule.box_n, t.n);
    ASSERT_LE(chosen.config.splits(), problem.split_k.value_or(1000));
    ASSERT_LE(chosen.scratch.bytes(), std::int64_t{2} << 30);
    ASSERT_TRUE(std::isfinite(chosen.estimated_us));
  }
}

TEST(Planner, TheCostModelNeverRanksBelowTheDivisorRule) {
  std::mt19937 random(4);
  for (int round = 0; round < 2000; ++round) {
    const Problem problem =
        fp8(any_extent(random, 14), 8 * any_extent(random, 13), 128 * any_extent(random, 8));
    const Device& device = target(round % 2 == 0 ? "h100" : "h200");
    Problem by_rule = problem;
    by_rule.config = tools::divisor_rule(problem, device);
    ASSERT_TRUE(by_rule.config);
    ASSERT_LE(plan(problem, device, {}).estimated_us, plan(by_rule, device).estimated_us)
        << describe(problem);
  }
}

TEST(Planner, ALongKOverFewTilesIsSplitButNeverIntoEmptyParts) {
  EXPECT_GT(plan(fp8(16, 256, 16384), target("h100")).config.tiling.split_k, 1);
  Problem five_steps = fp8(64, 256, 640);
  five_steps.config = parse_config("sm90_skinny-64x128x128-swap-split4");
  EXPECT_THAT(error_of([&] { plan(five_steps, target("h100")); }), HasSubstr("would be empty"));
  five_steps.config->tiling.split_k = 3;
  EXPECT_EQ(plan(five_steps, target("h100")).source, PlanSource::forced);
}

TEST(Planner, EveryMGetsTheConfigOfTheEndOfItsRun) {
  const Device& h100 = target("h100");
  const Problem tuned = Problem::packed(3000, 6144, 4096, DType::e4m3, DType::bf16);
  const Problem wide = Problem::packed(3000, 1280, 8192, DType::bf16, DType::bf16);
  for (Problem problem : {tuned, wide.with(packing_of(Format::int4)), wide.grouped(Grouping::offsets, 16)}) {
    const std::vector<std::int64_t> ends = ends_of_runs(problem, TuningTable::built_in());
    EXPECT_LT(ends.size(), 700);
    const auto config_at = [&](std::int64_t m) {
      problem.m = m;
      return name_of(plan(problem, h100).config);
    };
    for (std::int64_t m = 1; m <= 3000; m += 7)
      ASSERT_EQ(config_at(m), config_at(*std::ranges::lower_bound(ends, m))) << m;
  }
}

TEST(Planner, SplitsAreEqualSharesOfTheStrips) {
  EXPECT_EQ(split_count(5, 4), 3);
  EXPECT_EQ(split_count(9, 4), 3);
  EXPECT_EQ(split_count(3, 100), 3);
  EXPECT_EQ(split_count(0, 4), 1);
  for (const char* name : {"cpu", "a100", "h100"})
    EXPECT_GT(plan(fp8(4, 16, 1 << 22), target(name)).config.planes, 1) << name;
}

TEST(Planner, OddSizesStayOnTensorCores) {
  const auto bf16 = [](std::int64_t m, std::int64_t n, std::int64_t k, bool b_is_k_by_n = false) {
    return plan(Problem::packed(m, n, k, DType::bf16, EpilogueOps{}, b_is_k_by_n), target("h100"));
  };
  for (const Plan& direct : {bf16(2048, 4095, 4096), bf16(16, 50257, 768), bf16(4096, 4096, 4096, true)}) {
    EXPECT_EQ(backend_of(direct.config.family), "sm90");
    EXPECT_EQ(direct.scratch.bytes(), 0);
  }
  const Plan odd_k = bf16(2048, 4096, 4095);
  EXPECT_TRUE(odd_k.config.repack);
  EXPECT_EQ(backend_of(odd_k.config.family), "sm90");
  EXPECT_THAT(odd_k.candidates,
              testing::Contains(testing::Field(&Candidate::refusal, HasSubstr("multiples of 16 bytes"))));
}

TEST(Planner, TheSuiteNeedsNoScratchEvenWithLambdas) {
  const detail::Shortlist list = detail::shortlist(DType::e4m3, DType::bf16, false);
  std::vector<Config> fused(list.count);
  std::transform(list.items, list.items + list.count, fused.begin(),
                 [](const auto& item) { return item.config; });
  for (const Config& config : fused)
    EXPECT_THAT(catalogue(target(backend_of(config.family) == "sm90" ? "h100" : "b200")),
                testing::Contains(config));
  for (const auto [n, k] : timing::kSuiteShapes) {
    for (const std::int64_t m : timing::kSuiteM) {
      Problem problem = fp8(m, n, k);
      EXPECT_EQ(plan(problem, target("h100")).scratch.bytes(), 0);
      problem.hooks = {.has_map = true, .are_compiled = true};
      EXPECT_EQ(plan(problem, target("h100"), TuningTable::built_in(), fused).scratch.bytes(), 0)
          << describe(problem);
      EXPECT_GE(plan(problem, target("h100")).config.planes, 1);
    }
  }
}

TEST(Planner, ARowThatCannotServeIsPassedOver) {
  const Device& device = target("b200");
  const auto row = [&](const char* config) {
    return TuningRow{device.name, "", "e4m3", 512, 512, 1, 64, config, 1};
  };
  const TuningTable table{{row("sm80_general-64x64x64"), row("sm90_persistent-128x128x128-stages4"),
                           row("from_a_later_release")}};
  const Plan chosen = plan(fp8(64, 512, 512), device, table);
  EXPECT_EQ(chosen.source, PlanSource::table);
  EXPECT_EQ(name_of(chosen.config), "sm80_general-64x64x64");
  EXPECT_EQ(plan(fp8(65, 512, 512), device, table).source, PlanSource::heuristic);
}

TEST(Config, NamesAreDistinctAndParseBack) {
  std::set<std::string> names;
  for (const Config& config : catalogue(target("h100"))) {
    EXPECT_TRUE(names.insert(name_of(config)).second) << name_of(config);
    EXPECT_EQ(parse_config(name_of(config)), config);
  }
}

TEST(Config, MistakesAreNamed) {
  const auto forcing = [](const char* name) {
    return error_of([&] {
      Problem problem = fp8(512, 512, 512);
      problem.config = parse_config(name);
      plan(problem, target("h100"));
    });
  };
  EXPECT_THAT(forcing("sm91-1x1x1"), HasSubstr("no kernel family 'sm91'"));
  EXPECT_THAT(forcing("sm90_skinny-8x64"), HasSubstr("followed by a tile"));
  EXPECT_THAT(forcing("sm90_skinny-8x64x128-swap-split0"), HasSubstr("'split0'"));
  EXPECT_THAT(forcing("sm90_persistent-100x128x128-stages4"), HasSubstr("64, 128, 192 or 256"));
  EXPECT_THAT(forcing("sm90_persistent-256x208x128-stages2"), HasSubstr("registers"));
  EXPECT_THAT(forcing("sm90_persistent-256x8x512-stages4"), HasSubstr("shared memory"));
}

TEST(TileOrder, VisitsEveryTileOnce) {
  for (u32 shape = 0; shape < 9 * 9 * 9; ++shape) {
    const TileOrder order{1 + shape % 9, 1 + shape / 9 % 9, 1 + shape / 81};
    std::set<std::pair<u32, u32>> seen;
    for (u32 position = 0; position < order.size(); ++position) {
      const TileIndex tile = order[position];
      ASSERT_TRUE(tile.m < order.tiles_m && tile.n < order.tiles_n && seen.emplace(tile.m, tile.n).second);
    }
  }
}

}  // namespace
}  // namespace matmux::test
