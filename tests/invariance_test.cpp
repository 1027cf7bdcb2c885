// Under batch_invariant, a row has the same bits whatever rows go with it.
#include "tests/generator.hpp"

namespace matmux::test {
namespace {

using std::int64_t;

class Invariance : public OnEachDevice {};

INSTANTIATE_TEST_SUITE_P(On, Invariance, testing::Values("cpu", "cuda"),
                         [](const auto& test) { return test.param; });

constexpr int64_t kRows = 330;
/// Where the smaller calls start, and their rows.
constexpr std::pair<int64_t, int64_t> kParts[] = {{0, 1}, {1, 5}, {6, 24}, {30, 100}, {130, 200}};

/// Sums in FP32 show every difference in their order.
std::vector<Case> kinds(int64_t n, int64_t k) {
  const Case wide{
      .m = kRows, .n = n, .k = k, .a_type = DType::bf16, .c_type = DType::f32, .scale_b = Scaling::none};
  std::vector<Case> cases(7, wide);
  cases[1].b_type = cases[2].b_type = DType::e4m3;
  cases[1].scale_b = Scaling::line, cases[1].bias = cases[1].residual = DType::bf16;
  cases[2].scale_b = Scaling::block;
  cases[3].packing = packing_of(Format::int4);
  cases[4].packing = packing_of(Format::mxfp4), cases[4].group = 32;
  cases[5].a_type = cases[5].b_type = DType::f32;
  cases[6].residual = DType::f32, cases[6].scale_b = Scaling::line, cases[6].k -= 3;
  return cases;
}

TEST_P(Invariance, OfAProduct) {
  std::vector<Case> cases = kinds(256, 2048);
  for (const int fp8 : {1, 2}) {
    cases.push_back(cases[fp8]);
    cases.back().a_type = DType::e4m3, cases.back().scale_a = cases.back().scale_b;
  }
  for (const Case& spec : cases) {
    std::mt19937 random(1);
    const verify::RandomExperts weight(context(), spec, 1, 1, random);
    const auto draw = [&](DType type, int64_t cols) {
      return verify::draw_matrix(context(), type, kRows, cols, Values::normal, random, {.packed = true});
    };
    const MirroredMatrix a = draw(spec.a_type, spec.k),
                         residual = draw(spec.residual.value_or(DType::f32), spec.n);
    const MirroredMatrix scale_a =
        draw(DType::f32, spec.scale_a == Scaling::block ? ceil_div(spec.k, kScaleBlock) : 1);
    MirroredMatrix c(context(), spec.c_type, kRows, spec.n);
    const Experts b = weight.on_device();
    const auto multiply = [&](int64_t first, int64_t rows) {
      const auto part = [&](const MirroredMatrix& all) {
        return all.device().block(first, 0, rows, all.device().cols);
      };
      Options options{.scale_a = part(scale_a), .bias = b.bias, .batch_invariant = true};
      if (b.scale.tensor) options.scale_b = b.scale.tensor->transposed();
      if (spec.residual) options.residual = part(residual);
      matmul(part(c), part(a), b.weight.transposed(), context(), options);
      return Problem::of(part(c), part(a), b.weight.transposed(), options);
    };
    SCOPED_TRACE(describe(multiply(0, kRows)));
    c.download();
    const std::vector<unsigned char> together = c.bytes();
    c.poison();
    for (const auto& [first, rows] : kParts) multiply(first, rows);
    c.download();
    EXPECT_TRUE(c.bytes() == together);
  }
}

TEST_P(Invariance, OfARoutedLayer) {
  for (Case spec : kinds(256, 384)) {
    spec.activation = Activation::swiglu;
    verify::MoeTrial trial(context(), {spec, 6, 3, 0.1});
    SCOPED_TRACE(describe(trial.problem()));
    ASSERT_EQ(trial.run({.batch_invariant = true}), kRight);
    const std::vector<unsigned char> together = trial.y().bytes();
    trial.y().poison();
    for (const auto& [first, rows] : kParts) trial.enqueue({.batch_invariant = true}, first, rows);
    trial.y().download();
    EXPECT_TRUE(trial.y().bytes() == together);
  }
}

/// The configs that the planner would pick on a GPU at these sizes are few, so this holds all that it may
/// pick.
TEST_P(Invariance, OfEveryConfigThatIsAllowed) {
  const Case fp8{.m = 150,
                 .n = 384,
                 .k = 1536,
                 .c_type = DType::f32,
                 .scale_a = Scaling::line,
                 .scale_b = Scaling::line,
                 .residual = DType::f32};
  Case int4 = fp8;
  int4.a_type = DType::bf16, int4.packing = packing_of(Format::int4), int4.residual.reset();
  for (const Case& spec : {fp8, int4}) {
    Trial trial(context(), spec);
    const std::vector<Problem> all =
        catalogue_problems(context().device(), trial.problem({.batch_invariant = true}));
    std::vector<Problem> some;
    for (std::size_t i = 0; i < all.size(); i += 1 + all.size() / 12) some.push_back(all[i]);
    context().prepare(some);
    std::vector<unsigned char> first;
    for (const Problem& problem : some) {
      trial.enqueue({.batch_invariant = true, .config = problem.config});
      trial.c().download();
      if (first.empty()) first = trial.c().bytes();
      EXPECT_TRUE(trial.c().bytes() == first) << name_of(problem.config.value());
    }
    EXPECT_EQ(trial.judge(), kRight);
  }
}

TEST(BatchInvariance, ABatchSumsAsOneMatrixDoesAndMayBeUnaligned) {
  const Device& h100 = target("h100");
  Problem packed = Problem::packed(16, 4096, 4096, DType::bf16, DType::bf16).with(packing_of(Format::int4));
  Problem unaligned = Problem::packed(64, 256, 100, DType::bf16, {}, true);
  packed.batch_invariant = unaligned.batch_invariant = true;
  EXPECT_EQ(plan(packed.grouped(Grouping::batched, 2), h100).schedule.split_depth,
            plan(packed, h100).schedule.split_depth);
  for (const Grouping grouping : {Grouping::batched, Grouping::offsets})
    EXPECT_EQ(plan(unaligned.grouped(grouping, 4), h100).config.family, Family::sm80_general);
}

TEST(BatchInvariance, IsRefusedByNameWhereNoFamilyKeepsIt) {
  Problem problem = Problem::packed(16, 4096, 4096, DType::bf16, DType::bf16);
  problem.batch_invariant = true;
  EXPECT_THAT(error_of([&] { plan(problem, target("mi300x")); }), HasSubstr("not batch-invariant"));
  EXPECT_EQ(plan(problem, target("b200")).config.family, Family::sm80_general);
  problem.config = parse_config("sm90_skinny-16x64x512-swap-split2");
  EXPECT_THAT(error_of([&] { plan(problem, target("h100")); }), HasSubstr("does not split"));
}

}  // namespace
}  // namespace matmux::test
