#include "tests/fixtures.hpp"
#include "timing/layer_workload.hpp"
#include "tools/problem_form.hpp"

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

/// Otherwise `prepare` and `precompile` would compile kernels that no call uses.
TEST(ProblemForm, DescribesWhatACallWithSuchOperandsIs) {
  const Context context({.device = "cpu"});
  timing::OperandPool pool(context, DType::bf16);
  for (tools::ProblemForm form :
       {tools::ProblemForm{.dtype = "bf16", .has_bias = true, .has_residual = true},
        {.scales = "block", .weights = "e4m3"},
        {.scales = "channel", .weights = "i8"},
        {.weights = "int4", .group = 64, .has_zero_points = true, .scale_dtype = "f16"},
        {.activation = "swiglu_oai",
         .limit = 7,
         .interleaved = true,
         .batch_invariant = true,
         .weights = "nvfp4"}}) {
    for (const auto grouping :
         {&tools::ProblemForm::batch, &tools::ProblemForm::offsets, &tools::ProblemForm::counts}) {
      tools::ProblemForm grouped = form;
      grouped.*grouping = 100;
      const Problem product = grouped.problem(3, 260, 320);
      EXPECT_EQ(timing::Workload(pool, product).packed_problem(), product) << describe(product);
    }
    form.experts = 100, form.top_k = 2;
    const MoeProblem layer = form.layer(3, 204, 320);
    EXPECT_EQ(timing::LayerWorkload(pool, layer).packed_problem(), layer) << describe(layer);
  }
}

}  // namespace
}  // namespace matmux::test
