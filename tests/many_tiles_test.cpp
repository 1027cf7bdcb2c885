// On Hopper, a tile's store runs beside the next tile's product. Only a block with several tiles shows that.
#include <set>

#include "tests/fixtures.hpp"

namespace matmux::test {
namespace {

using verify::Scaling;

class ManyTiles : public DeviceTest {
 protected:
  void SetUp() override {
    open("cuda");
    if (!IsSkipped() && context().device().architecture != 90) GTEST_SKIP() << "needs a Hopper GPU";
  }

  /// Every config that takes turns, and of the others those whose output fits their buffer, or does not.
  void expect_right(const Case& spec) {
    const std::set<std::string> sharing{
        "sm90_persistent-128x256x128-stages3-cluster2x1", "sm90_persistent-128x256x128-stages4-cluster2x1",
        "sm90_persistent-128x256x128-swap-stages3-cluster2x1", "sm90_persistent-64x64x256-stages6"};
    Trial trial(context(), spec);
    std::vector<Problem> problems;
    for (const Config& config : catalogue(context().device())) {
      const Problem problem = trial.problem({.config = config});
      if ((config.tiling.turns || sharing.contains(name_of(config))) &&
          verify::has_kernel(problem, context().device()))
        problems.push_back(problem);
    }
    ASSERT_GE(problems.size(), 6);
    context().prepare(problems);
    for (const Problem& problem : problems)
      EXPECT_EQ(trial.run({.config = problem.config}), kRight) << name_of(problem.config.value_or(Config{}));
  }
};

TEST_F(ManyTiles, IntegersOfOneStepAndOfMoreThanALap) {
  for (const int k : {100, 900})
    expect_right({.m = 4100, .n = 2312, .k = k, .a_type = DType::i8, .c_type = DType::i32});
}

TEST_F(ManyTiles, ScalesABiasAndAResidualInPlace) {
  expect_right({.m = 4100,
                .n = 2312,
                .k = 700,
                .a_type = DType::bf16,
                .values = Values::small_integers,
                .scale_a = Scaling::line,
                .scale_b = Scaling::line,
                .bias = DType::f32,
                .residual = DType::bf16,
                .residual_is_c = true});
}

TEST_F(ManyTiles, SwigluToFp8) {
  expect_right({.m = 4100,
                .n = 2304,
                .k = 400,
                .c_type = DType::e4m3,
                .activation = Activation::swiglu,
                .out_scale = Scaling::tensor,
                .fast_accum = true});
}

TEST_F(ManyTiles, AnOutputThatTmaCannotWrite) {
  expect_right({.m = 4100,
                .n = 2311,
                .k = 200,
                .a_type = DType::f16,
                .values = Values::small_integers,
                .c = {.packed = true}});
}

}  // namespace
}  // namespace matmux::test
