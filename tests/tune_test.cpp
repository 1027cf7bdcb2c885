#include "tests/fixtures.hpp"

namespace matmux::test {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;

class Tune : public testing::Test {
 protected:
  static Problem problem(std::int64_t m, DType type = DType::bf16) {
    return Problem::packed(m, 48, 64, type, DType::f32);
  }

  const Context context_{{.device = "cpu"}};
};

TEST_F(Tune, TakesProblemsOfAnyTypeInAnyOrder) {
  const TemporaryDirectory directory;
  const auto table = directory.path() / "table.csv";
  const std::vector problems{problem(12), problem(11, DType::f32), problem(10)};
  std::vector<std::tuple<std::string, int, int>> found;
  for (const TuningResult& result : tune(context_, problems, {.table = table, .shortlist = 2})) {
    EXPECT_THAT(result.faults, testing::IsEmpty());
    EXPECT_EQ(result.row.config, name_of(result.timings.front().candidate.config));
    found.emplace_back(result.row.dtype, result.row.m_min, result.row.m_max);
  }
  EXPECT_THAT(found,
              ElementsAre(FieldsAre("bf16", 11, 12), FieldsAre("f32", 6, 11), FieldsAre("bf16", 6, 10)));

  const Context tuned({.device = "cpu", .tuning_table = table});
  for (const Problem& p : problems)
    EXPECT_EQ(plan(p, tuned.device(), tuned.tuning()).source, PlanSource::table);
}

TEST_F(Tune, FastAccumulationHasRowsOfItsOwn) {
  const TemporaryDirectory directory;
  const auto path = directory.path() / "table.csv";
  const Problem plain = problem(4, DType::e4m3);
  Problem fast = plain;
  fast.fast_accum = true;
  tune(context_, std::vector{plain, fast}, {.table = path, .shortlist = 1});

  const std::vector<TuningRow> rows = TuningTable::load(path).rows;
  ASSERT_EQ(rows.size(), 2);
  EXPECT_EQ(rows[1].dtype, "e4m3-fast_accum");
  const Device& device = context_.device();
  EXPECT_TRUE(rows[0].covers(plain, device) && rows[1].covers(fast, device));
  EXPECT_FALSE(rows[0].covers(fast, device) || rows[1].covers(plain, device));
}

TEST_F(Tune, AnInterruptStopsItWithinAProblem) {
  int results = 0;
  const TuneOptions options{.progress = [&](std::size_t, const TuningResult&) { ++results; },
                            .interrupt = [] { throw Error(ErrorKind::argument, "stop"); }};
  EXPECT_EQ(error_of([&] { tune(context_, std::vector{problem(4)}, options); }), "stop");
  EXPECT_EQ(results, 0);
}

TEST_F(Tune, RefusesWhatItCannotTime) {
  std::vector problems{problem(4)};
  EXPECT_THAT(error_of([&] { tune(context_, problems, {.shortlist = 0}); }), HasSubstr("shortlist"));
  problems[0].hooks.has_map = true;
  EXPECT_THAT(error_of([&] { tune(context_, problems); }), HasSubstr("no hooks"));
}

}  // namespace
}  // namespace matmux::test
