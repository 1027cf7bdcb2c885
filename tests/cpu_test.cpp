#include <hwy/targets.h>

#include <cmath>

#include "tests/fixtures.hpp"

namespace matmux::test {
namespace {

using verify::element;
using verify::Scaling;

auto all(float value) {
  return [value](auto, auto) { return value; };
}

/// Runs each test with every instruction set that this machine has.
class Cpu : public DeviceTest, public testing::WithParamInterface<std::int64_t> {
 protected:
  void SetUp() override {
    hwy::SetSupportedTargetsForTest(GetParam());
    open("cpu");
    ASSERT_THAT(context().compiler(), HasSubstr(hwy::TargetName(GetParam())));
  }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  /// At few rows and at many, which take different kernels.
  void expect_right(Case spec) {
    for (const std::int64_t m : {1, 3, 7, 21}) {
      spec.m = m;
      Trial trial(context(), spec);
      EXPECT_EQ(trial.run(), kRight) << describe(trial.problem());
    }
  }

  float last_of_product(const MirroredMatrix& a, const ConstView& weight, const Options& options = {}) {
    MirroredMatrix c(context(), DType::f32, a.device().rows, weight.rows);
    matmul(c.device(), a.device(), weight.transposed(), context(), options);
    c.download();
    return float(element(c.host(), c.host().rows - 1, c.host().cols - 1));
  }
};

INSTANTIATE_TEST_SUITE_P(With, Cpu, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& test) { return hwy::TargetName(test.param); });

TEST_P(Cpu, EveryTypeInEitherLayout) {
  for (const DType type : kInputDTypes) {
    for (const bool is_n_by_k : {true, false}) {
      for (const Scaling scaling : {Scaling::number, Scaling::block})
        expect_right({.m = 0,
                      .n = 150,
                      .k = 555,
                      .a_type = type,
                      .scale_a = scaling,
                      .scale_b = scaling,
                      .b = {.transposed = is_n_by_k}});
    }
  }
  expect_right({.m = 0, .n = 70, .k = 1111, .a_type = DType::i8, .c_type = DType::i32});
}

TEST_P(Cpu, EveryPackedFormat) {
  using enum Format;
  for (const Packing& packing :
       {packing_of(int4), packing_of(int4, 64, DType::f16, true), packing_of(int4, 32, DType::f32, true),
        packing_of(mxfp4), packing_of(nvfp4), packing_of(lossless)}) {
    // The up half starts inside a unit, and K ends inside the first half of one.
    expect_right({.m = 0,
                  .n = 182,
                  .k = 2 * 128 + 62,
                  .a_type = DType::bf16,
                  .activation = Activation::swiglu,
                  .packing = packing});
    expect_right({.m = 0,
                  .n = 96,
                  .k = 1152,
                  .a_type = packing.format == lossless ? DType::bf16 : DType::f16,
                  .values = Values::small_integers,
                  .packing = packing});
  }
}

TEST_P(Cpu, SubnormalsAreNeitherReadNorWrittenAsZero) {
  for (const std::int64_t m : {1, 20}) {
    for (const auto& [x, w] :
         {std::pair{0x1p-130F, 0x1p100F}, {0x1p100F, 0x1p-130F}, {0x1p-70F, 0x1p-70F}, {0x1p-56F, 0x1p-80F}})
      EXPECT_EQ(
          last_of_product(matrix(DType::bf16, m, 64, all(x)), matrix(DType::bf16, 40, 64, all(w)).device()),
          64 * (x * w))
          << m;
  }
}

TEST_P(Cpu, AHugeBlockScaleAndATinyOneDoNotOverflowOnTheWay) {
  for (const std::int64_t m : {1, 20}) {
    for (const float of_a : {0x1p125F, 0x1p-125F}) {
      const MirroredMatrix groups = matrix(DType::f32, m, 2, all(of_a)),
                           blocks = matrix(DType::f32, 2, 1, all(1 / of_a));
      EXPECT_EQ(last_of_product(matrix(DType::e4m3, m, 256, all(16)),
                                matrix(DType::e4m3, 40, 256, all(16)).device(),
                                {.scale_a = groups.device(), .scale_b = blocks.device()}),
                65536)
          << m;
    }
  }
}

/// The first row of a holds a subnormal, which sends its neighbours through other instructions.
TEST_P(Cpu, AnInvariantRowDependsOnNeitherItsNeighboursNorTheConfig) {
  std::mt19937 random(1);
  const auto normal = [&](auto, auto) { return std::normal_distribution<float>()(random); };
  const MirroredMatrix wide = matrix(DType::bf16, 48, 1400, normal),
                       narrow = matrix(DType::e4m3, 48, 1400, normal);
  const MirroredMatrix a = matrix(DType::bf16, 5, 1400, [&](auto row, auto k) {
    return row == 0 && k % 100 == 0 ? 0x1p-130F : normal(row, k);
  });
  const PackedWeight int4 = pack(wide.device(), Format::int4, context());
  for (const ConstView& weight : {ConstView(wide.device()), ConstView(narrow.device()), int4.view}) {
    const auto last_row = [&](std::int64_t rows, const std::optional<Config>& config) {
      std::vector<float> c(rows * 48);
      matmul(view(c.data(), rows, 48), a.device().block(5 - rows, 0, rows, 1400), weight.transposed(),
             context(), {.batch_invariant = true, .config = config});
      return std::vector(c.end() - 48, c.end());
    };
    const std::vector<float> alone = last_row(1, {});
    for (const Config& config : catalogue(context().device()))
      EXPECT_EQ(last_row(5, config), alone) << name_of(config);
  }
}

TEST_P(Cpu, HugeAndTinyActivationsMeetPackedWeights) {
  for (const float x : {0x1p126F, 0x1p-130F}) {
    const float w = x > 1 ? 0x1p-40F : 0x1p40F;
    const PackedWeight weight = pack(matrix(DType::f32, 16, 128, all(w)).device(), Format::mxfp4, context());
    EXPECT_EQ(last_of_product(matrix(DType::bf16, 1, 128, all(x)), weight.view), 128 * (x * w));
  }
}

}  // namespace
}  // namespace matmux::test
