// Batches, groups and moe(): the cases that other libraries' users have reported, and the limits.
#include "tests/generator.hpp"

namespace matmux::test {
namespace {

using std::int64_t;
using verify::as_batch;
using verify::element;
using verify::GroupTrial;
using verify::MirroredIndices;
using verify::MoeTrial;

const Case kWide{.m = 8,
                 .n = 256,
                 .k = 192,
                 .a_type = DType::bf16,
                 .scale_b = Scaling::none,
                 .activation = Activation::swiglu};

Case sized(Case spec, int64_t m, int64_t n, int64_t k) {
  spec.m = m, spec.n = n, spec.k = k;
  return spec;
}

class Grouped : public OnEachDevice {
 protected:
  [[nodiscard]] MirroredMatrix filled(DType type, int64_t rows, int64_t cols, float value) const {
    return matrix(type, rows, cols, [&](auto, auto) { return value; });
  }

  /// The first column of y, for experts that multiply a token of ones by `factors`.
  std::vector<double> through_multipliers(const std::vector<float>& factors, const std::vector<int64_t>& ids,
                                          int64_t top_k, float weight, const MoeOptions& options) {
    constexpr int64_t width = 64;
    const int64_t experts = std::ssize(factors), tokens = std::ssize(ids) / top_k;
    const MirroredMatrix identity =
        matrix(DType::bf16, experts * width, width, [](int64_t n, int64_t k) { return n % width == k; });
    const MirroredMatrix down = matrix(DType::bf16, experts * width, width, [&](int64_t n, int64_t k) {
      return n % width == k ? factors[n / width] : 0;
    });
    MirroredIndices on_device(context(), tokens, top_k, true);
    on_device.assign(ids);
    const MirroredMatrix x = filled(DType::bf16, tokens, width, 1),
                         weights = filled(DType::f32, tokens, top_k, weight);
    MirroredMatrix y(context(), DType::bf16, tokens, width);
    moe(y.device(), x.device(), {as_batch(identity.device(), experts)}, {as_batch(down.device(), experts)},
        on_device.device(), weights.device(), context(), options);
    y.download();
    return verify::row_of(y.host().transposed(), 0);
  }
};

INSTANTIATE_TEST_SUITE_P(On, Grouped, testing::Values("cpu", "cuda"),
                         [](const auto& test) { return test.param; });

TEST_P(Grouped, ALimitClampsTheGateAndTheUp) {
  const MirroredMatrix a = filled(DType::bf16, 1, 1, 1);
  const MirroredMatrix b = matrix(DType::bf16, 1, 2, [](auto, int64_t n) { return n == 0 ? 20 : -30; });
  MirroredMatrix c(context(), DType::f32, 1, 1);
  matmul(c.device(), a.device(), b.device(), context(), {.activation = Activation::swiglu, .limit = 10});
  c.download();
  EXPECT_NEAR(element(c.host(), 0, 0), -99.995, 1e-3);
}

TEST_P(Grouped, SmallAndEmptyGroupsLeaveTheRestUntouched) {
  EXPECT_EQ(GroupTrial(context(), {kWide, Grouping::counts, 3, {3, 0, 8}}).run(), kRight);
  EXPECT_EQ(GroupTrial(context(), {kWide, Grouping::offsets, 3, {0, 0, 0}}).run(), kRight);
}

TEST_P(Grouped, BadOffsetsStayInsideTheOperands) {
  constexpr int64_t huge = int64_t{1} << 40;
  for (const std::vector<int64_t>& sizes :
       {std::vector<int64_t>{200, 100, 150, 290}, {-5, 7, -huge, 9}, {100, huge, 301, 2}}) {
    for (const Grouping grouping : {Grouping::offsets, Grouping::counts})
      EXPECT_EQ(GroupTrial(context(), {sized(kWide, 300, 256, 192), grouping, 4, sizes, true}).run(), kRight);
  }
}

TEST_P(Grouped, ThereMayBeMoreGroupsThanABlockHasThreads) {
  std::vector<int64_t> ends(2500);
  for (int64_t i = 0; i < std::ssize(ends); ++i) ends[i] = i * 3 / 2;
  EXPECT_EQ(GroupTrial(context(), {sized(kWide, 3800, 16, 16), Grouping::offsets, 2500, ends}).run(), kRight);
}

TEST_P(Grouped, ABatchMayShareEitherOperand) {
  const MirroredMatrix ones = filled(DType::bf16, 64, 64, 1);
  const MirroredMatrix counted = matrix(DType::bf16, 192, 64, [](int64_t row, auto) { return row / 64; });
  const ConstView one = ones.device(), many = as_batch(counted.device(), 3);
  for (const bool shares_a : {false, true}) {
    MirroredMatrix c(context(), DType::f32, 192, 64);
    matmul(as_batch(c.device(), 3), shares_a ? one : many, (shares_a ? many : one).transposed(), context());
    c.download();
    for (int64_t i = 0; i < 3; ++i) EXPECT_EQ(element(c.host(), 64 * i + 63, 63), 64.0 * double(i));
  }
}

TEST_P(Grouped, EachLosslessExpertHasItsOwnExceptions) {
  // One huge weight makes exceptions of all its neighbours, too many for their unit's header.
  constexpr int64_t size = 512;
  const MirroredMatrix wide = matrix(DType::bf16, 2 * size, size,
                                     [](int64_t n, int64_t k) { return n == size && k == 0 ? 0x1p20F : 1; });
  const PackedWeight packed = pack(as_batch(wide.device(), 2), Format::lossless, context());
  ASSERT_TRUE(packed.view.is_packed());
  const MirroredMatrix ones = filled(DType::bf16, 1, size, 1);
  MirroredMatrix c(context(), DType::f32, 2, size);
  matmul(as_batch(c.device(), 2), ones.device(), packed.transposed(), context());
  c.download();
  EXPECT_EQ(element(c.host(), 0, 0), size);
  EXPECT_EQ(element(c.host(), 1, 0), 0x1p20 + size - 1);
}

TEST_P(Grouped, PaddingIdsContributeNothing) {
  for (const std::optional<bool> sorts : {std::optional<bool>(), {true}}) {
    const MoeOptions options{.activation = Activation::none, .sorts = sorts};
    EXPECT_THAT(through_multipliers({1, 2}, {1, -1, -1, -1}, 2, 0.5F, options), testing::ElementsAre(1, 0));
    EXPECT_THAT(through_multipliers({2}, {0}, 1, 1.5F, options), testing::ElementsAre(3));
  }
}

TEST_P(Grouped, AnySkewIsRight) {
  EXPECT_EQ(MoeTrial(context(), {sized(kWide, 0, 256, 192), 4, 2}).run(), kRight);
  EXPECT_EQ(MoeTrial(context(), {sized(kWide, 700, 256, 192), 16, 2, 0, 1}).run(), kRight);
  EXPECT_EQ(MoeTrial(context(), {sized(kWide, 70, 256, 192), 16, 2, 1}).run(), kRight);
  EXPECT_EQ(MoeTrial(context(), {sized(kWide, (1 << 17) + 1, 16, 16), 1024, 2, 0, 0.2}).run(), kRight);
}

TEST_P(Grouped, ManyTokensOfWideExpertsAreSortedIntoACopy) {
  Case wide = sized(kWide, 300, 4096, 136), unaligned = sized(kWide, 300, 4096, 60);
  Case by_token = wide, by_group = wide;
  by_token.b_type = by_group.b_type = DType::e4m3;
  by_token.scale_b = Scaling::line;
  by_group.scale_b = Scaling::block;
  for (const Case& spec : {wide, unaligned, by_token, by_group}) {
    MoeTrial trial(context(), {spec, 2, 2, 0.2});
    EXPECT_EQ(plan(trial.problem(), context().device()).gate_up.problem.grouping, Grouping::sorted);
    EXPECT_EQ(trial.run({.constant_b = true}), kRight);
  }
}

TEST_P(Grouped, EmptyExtentsAreRight) {
  Case biased = kWide;
  biased.bias = biased.residual = DType::bf16;
  EXPECT_EQ(MoeTrial(context(), {biased, 4, 0}).run(), kRight);
  biased.bias.reset();
  EXPECT_EQ(MoeTrial(context(), {sized(biased, 5, 0, 64), 4, 2}).run(), kRight);
}

TEST_P(Grouped, GptOssNeedsNoPadding) {
  Case spec = sized(kWide, 1, 5760, 2880);
  spec.packing = packing_of(Format::mxfp4), spec.group = 32;
  spec.bias = DType::bf16;
  spec.activation = Activation::swiglu_oai, spec.limit = 7, spec.interleaved = true;
  MoeTrial trial(context(), {spec, 1, 2});
  EXPECT_EQ(trial.run(), kRight);
  EXPECT_EQ(trial.run({.sorts = true}), kRight);
}

TEST_P(Grouped, AReplayWithOtherIdsGivesTheBitsOfAPlainCall) {
  for (const int64_t tokens : {1, 150}) {
    MoeTrial trial(context(), {sized(kWide, tokens, 256, 192), 16, 4, 0.1});
    const Replay replay = context().record([&](Stream stream) {
      for (int call = 0; call < 3; ++call) trial.enqueue({.constant_b = true, .stream = stream});
    });
    for (int round = 0; round < 3; ++round) {
      trial.reroute();
      ASSERT_EQ(trial.run(), kRight);
      const std::vector<unsigned char> plain = trial.y().bytes();
      trial.y().poison();
      replay();
      trial.y().download();
      EXPECT_EQ(trial.y().bytes(), plain);
    }
  }
}

TEST(Experts, FewTokensTakeTwoLaunchesAndLongBatchesBoundedScratch) {
  const Device h100 = target("h100");
  const auto layer = [](int64_t tokens, DType weights) {
    MoeProblem problem{Problem::packed(tokens, 512, 7168, DType::bf16, {.activation = Activation::swiglu}),
                       Problem::packed(tokens, 7168, 256, DType::bf16, DType::bf16), 256, 8};
    problem.gate_up.b = problem.down.b = {.type = weights, .block_scaled = weights == DType::e4m3};
    return problem;
  };
  for (const DType weights : {DType::bf16, DType::e4m3}) {
    EXPECT_FALSE(plan(layer(1, weights), h100).sorts);
    EXPECT_TRUE(plan(layer(64, weights), h100).sorts);
    EXPECT_LE(plan(layer(4096, weights), h100).scratch.bytes, 4096 * 8 * (7168 + 256 + 8) * 2);
    EXPECT_LE(plan(layer(1 << 24, weights), h100).scratch.bytes, 1.01 * (1 << 30));
  }
  EXPECT_THAT(error_of([&] { plan(layer(64, DType::bf16), target("mi300x")); }),
              HasSubstr("takes no batches or groups"));
}

TEST(Experts, MistakesAreNamed) {
  const Context cpu({.device = "cpu"});
  std::vector<float> memory(4096);
  const auto at = [&](int offset, int64_t rows, int64_t cols, int64_t batch = 1) {
    return View{memory.data() + offset, DType::f32, rows, cols, cols, 1, batch, rows * cols};
  };
  const int numbers[8] = {};
  const View y = at(0, 2, 4), x = at(100, 2, 4), weights = at(200, 2, 2);
  const Experts gate_up{at(300, 6, 4, 3)}, down{at(400, 4, 3, 3)};
  const Indices ids{numbers, false, 2, 2};
  const auto refusal = [&](const Experts& first, const Experts& second, const Indices& chosen,
                           const MoeOptions& options = {}) {
    return error_of([&] { moe(y, x, first, second, chosen, weights, cpu, options); });
  };
  EXPECT_THAT(refusal(gate_up, down, ids), HasSubstr("nothing was thrown"));
  EXPECT_THAT(refusal(gate_up, {at(400, 4, 3, 2)}, ids), HasSubstr("down must be a batch of 3"));
  EXPECT_THAT(refusal(gate_up, {at(400, 3, 4, 3)}, ids), HasSubstr("its down (H,I)"));
  EXPECT_THAT(refusal({gate_up.weight, at(500, 5, 1, 3)}, down, ids),
              HasSubstr("gate_up_scale must be one number"));
  EXPECT_THAT(refusal(gate_up, down, {numbers, false, 3, 2}), HasSubstr("ids must have a row for each"));
  EXPECT_THAT(refusal(gate_up, {at(0, 4, 3, 3)}, ids), HasSubstr("y must not overlap down"));
  EXPECT_THAT(refusal(gate_up, down, ids, {.limit = -1}), HasSubstr("limit must not be negative"));

  const auto of_product = [&](const View& c, const Options& options) {
    return error_of([&] { matmul(c, x, gate_up.weight.transposed(), cpu, options); });
  };
  const Indices three{numbers, false, 1, 3};
  EXPECT_THAT(of_product(at(0, 2, 6), {}), HasSubstr("b must be a batch of 1"));
  EXPECT_THAT(of_product(at(0, 2, 6), {.offsets = ids}), HasSubstr("offsets must be (1,3)"));
  EXPECT_THAT(of_product(at(0, 2, 6), {.offsets = three, .counts = three}), HasSubstr("both were given"));
  EXPECT_THAT(of_product(at(0, 2, 6, 3), {.limit = 1}), HasSubstr("limit goes with a gated activation"));
}

}  // namespace
}  // namespace matmux::test
