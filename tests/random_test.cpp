// The seeded random half of the shared correctness suite.
#include <fmt/format.h>

#include "support/text.hpp"
#include "tests/generator.hpp"

namespace matmux::test {
namespace {

/// On the model of AMD's GPUs, each case means a compilation.
const unsigned kCasesABatch = parse_number<unsigned>(environment("MATMUX_TEST_CASES_A_BATCH")).value_or(250);

class Random : public DeviceTest, public testing::WithParamInterface<std::tuple<const char*, unsigned>> {
 protected:
  void SetUp() override { open(std::get<0>(GetParam())); }

  using DeviceTest::adapted;
  static verify::GroupCase adapted(const verify::GroupCase& spec) { return spec; }

  template <class AnyTrial = Trial, class AnyCase>
  void run_batch(unsigned cases, AnyCase (Generator::*any_case)()) {
    const unsigned first_seed = std::get<1>(GetParam()) * cases;
    std::vector<AnyTrial> trials;
    std::vector<Problem> problems;
    for (unsigned seed = first_seed; seed < first_seed + cases; ++seed) {
      Generator generator(seed);
      const AnyTrial& trial = trials.emplace_back(context(), adapted((generator.*any_case)()));
      Problem& problem = problems.emplace_back(trial.problem());
      problem.config = generator.any_config(problem, context().device());
    }
    context().prepare(problems);
    for (unsigned i = 0; i < cases; ++i) {
      SCOPED_TRACE(fmt::format("seed {}: {} by {}", first_seed + i, describe(problems[i]),
                               name_of(plan(problems[i], context().device()).config)));
      EXPECT_EQ(trials[i].run(
                    {.pdl = static_cast<Pdl>(i % 5), .constant_b = i % 2 == 0, .config = problems[i].config}),
                kRight);
    }
  }
};

/// For the features that only the CPU and NVIDIA's GPUs have.
class RandomExtended : public Random {};
constexpr unsigned kExtendedCases = 25;

std::string name_of_batch(const testing::TestParamInfo<Random::ParamType>& test) {
  return fmt::format("{}_{}", std::get<0>(test.param), std::get<1>(test.param));
}

INSTANTIATE_TEST_SUITE_P(On, Random,
                         testing::Combine(testing::ValuesIn(kDevices),
                                          testing::Range(0U, 2000 / kCasesABatch)),
                         name_of_batch);
INSTANTIATE_TEST_SUITE_P(On, RandomExtended,
                         testing::Combine(testing::Values("cpu", "cuda"), testing::Range(0U, 12U)),
                         name_of_batch);

TEST_P(Random, Cases) { run_batch(kCasesABatch, &Generator::any_case); }
TEST_P(RandomExtended, NarrowWeights) { run_batch(2 * kExtendedCases, &Generator::any_decoded_case); }
TEST_P(RandomExtended, Groups) { run_batch<verify::GroupTrial>(kExtendedCases, &Generator::any_group_case); }

TEST_P(RandomExtended, RoutedLayers) {
  const Device& device = context().device();
  std::vector<verify::MoeTrial> trials;
  std::vector<MoeOptions> options;
  std::vector<MoeProblem> problems;
  for (unsigned i = 0; i < kExtendedCases; ++i) {
    Generator generator(std::get<1>(GetParam()) * kExtendedCases + i);
    const verify::MoeTrial& trial = trials.emplace_back(context(), generator.any_moe_case());
    const MoePlan planned = plan(trial.problem(), device);
    options.push_back({.pdl = static_cast<Pdl>(i % 5),
                       .constant_b = i % 2 == 0,
                       .sorts = planned.sorts,
                       .gate_up_config = generator.any_config(planned.gate_up.problem, device),
                       .down_config = generator.any_config(planned.down.problem, device)});
    problems.push_back(trial.problem(options.back()));
  }
  prepare(problems, context());
  for (unsigned i = 0; i < kExtendedCases; ++i) {
    const MoePlan planned = plan(problems[i], device);
    EXPECT_EQ(trials[i].run(options[i]), kRight)
        << fmt::format("case {}: {} by {}, then {} by {}", i, describe(planned.gate_up.problem),
                       name_of(planned.gate_up.plan.config), describe(planned.down.problem),
                       name_of(planned.down.plan.config));
  }
}

}  // namespace
}  // namespace matmux::test
