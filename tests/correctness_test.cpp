// The shared correctness suite: written once, and run on every back end that is present.
#include <cmath>
#include <cstring>
#include <random>
#include <thread>

#include "tests/fixtures.hpp"
#include "verify/selftest.hpp"

namespace matmux::test {
namespace {

using verify::element;
using verify::Placement;
using verify::Scaling;

class Correctness : public OnEachDevice {
 protected:
  std::optional<std::string> fault_in(const Case& spec) { return Trial(context(), adapted(spec)).run(); }

  MirroredMatrix times_transposed(const MirroredMatrix& a, const MirroredMatrix& weight,
                                  const Options& options = {}) {
    MirroredMatrix c(context(), DType::f32, a.device().rows, weight.device().rows);
    matmul(c.device(), a.device(), weight.device().transposed(), context(), options);
    c.download();
    return c;
  }
};

MATMUX_ON_EACH_DEVICE(Correctness);

TEST_P(Correctness, EveryConfigInTheCatalogue) {
  const std::vector<Config> configs = catalogue(context().device());
  const bool is_slow = is_on_a_model() || context().device().platform == Platform::cpu;
  for (const verify::Verdict& verdict : verify::selftest(context(), configs, {.small = is_slow})) {
    EXPECT_THAT(verdict.faults, testing::IsEmpty()) << name_of(verdict.config);
  }
}

TEST_P(Correctness, SizesOffTheTile) {
  const Placement packed{.packed = true};
  const Placement packed_weight{.transposed = true, .packed = true};
  for (const auto& [m, n, k] : {std::tuple(3, 3420, 1280), std::tuple(3, 1280, 3420), std::tuple(1, 1, 1)}) {
    EXPECT_EQ(fault_in({.m = m, .n = n, .k = k, .a = packed, .b = packed_weight, .c = packed}), kRight);
  }
}

TEST_P(Correctness, EmptyProblems) {
  EXPECT_EQ(fault_in({0, 8, 16}), kRight);
  EXPECT_EQ(fault_in({8, 0, 16}), kRight);
  EXPECT_EQ(fault_in({.m = 70, .n = 9, .k = 0, .values = Values::small_integers}), kRight);
  EXPECT_EQ(fault_in({.m = 70,
                      .n = 9,
                      .k = 0,
                      .scale_a = Scaling::block,
                      .bias = DType::f32,
                      .activation = Activation::silu,
                      .residual = DType::bf16}),
            kRight);

  MirroredMatrix c(context(), DType::f32, 2, 2);
  matmul(c.device(), {nullptr, narrow(), 2, 0}, {nullptr, narrow(), 0, 2}, context());
  c.download();
  EXPECT_EQ(element(c.host(), 1, 1), 0);
}

TEST_P(Correctness, ViewsAndMisalignedPointers) {
  for (Placement Case::* operand : {&Case::a, &Case::b, &Case::c}) {
    Case corner{512, 512, 512};
    (corner.*operand).padding = 512;
    EXPECT_EQ(fault_in(corner), kRight);
    Case misaligned{40, 136, 272};
    (misaligned.*operand).offset = 1;
    EXPECT_EQ(fault_in(misaligned), kRight);
  }
}

TEST_P(Correctness, PartialScaleBlocks) {
  for (const std::int64_t n : {16, 576, 2112}) {
    for (const std::int64_t m : {5, 300}) {
      EXPECT_EQ(fault_in({.m = m,
                          .n = n,
                          .k = 192,
                          .values = Values::small_integers,
                          .scale_a = Scaling::block,
                          .scale_b = Scaling::block}),
                kRight);
    }
  }
}

TEST_P(Correctness, GroupScalesInEitherOrder) {
  const MirroredMatrix a = matrix(narrow(), 4, 512, [](auto, auto k) { return k % 128 <= k / 128 ? 1 : 0; });
  const MirroredMatrix weight = matrix(narrow(), 8, 512, [](auto, auto) { return 1; });
  for (const bool is_column_major : {false, true}) {
    MirroredMatrix scales(context(), DType::f32, 4, 4, {.transposed = is_column_major});
    scales.fill([](auto row, auto group) { return float(1 << (4 * row + group)); });
    MirroredMatrix c = times_transposed(a, weight, {.scale_a = scales.device()});
    for (int row = 0; row < 4; ++row)
      EXPECT_EQ(element(c.host(), row, 7), (1 + 2 * 2 + 3 * 4 + 4 * 8) << 4 * row);
  }
}

TEST_P(Correctness, Fp8OutputIsScaledSaturatesAndKeepsNan) {
  if (!takes(narrow(), DType::e4m3)) GTEST_SKIP() << "the device has no e4m3 output";
  const MirroredMatrix eights = matrix(narrow(), 8, 16, [](auto row, auto) { return row == 7 ? NAN : 8; });
  MirroredMatrix c(context(), DType::e4m3, 8, 8);
  for (const auto& [out_scale, wanted] : {std::pair(0.25, 256), std::pair(1.0, 448), std::pair(-9.0, -448)}) {
    matmul(c.device(), eights.device(), eights.device().transposed(), context(),
           {.activation = Activation::relu, .out_scale = out_scale});
    c.download();
    EXPECT_EQ(element(c.host(), 3, 4), wanted);
    EXPECT_TRUE(std::isnan(element(c.host(), 7, 4)));
  }
}

TEST_P(Correctness, TheLongestIntegerSumIsExact) {
  if (!takes(DType::i8, DType::i32)) GTEST_SKIP() << "the device takes no i8";
  const MirroredMatrix a =
      matrix(DType::i8, 3, kMaxIntegerK, [](auto, auto k) { return k == 0 ? -127 : -128; });
  MirroredMatrix c(context(), DType::i32, 3, 3);
  for (const std::optional<int> split_k : {std::optional(1), std::optional<int>()}) {
    matmul(c.device(), a.device(), a.device().transposed(), context(), {.split_k = split_k});
    c.download();
    EXPECT_EQ(element(c.host(), 2, 1), std::int64_t{127} * 127 + (kMaxIntegerK - 1) * 128 * 128);
  }
}

TEST_P(Correctness, Fp32IsNotRoundedUnlessAsked) {
  const float fine = 1 + 0x1p-20F;
  MirroredMatrix c =
      times_transposed(matrix(DType::f32, 300, 64, [&](auto, auto k) { return k == 9 ? fine : 0; }),
                       matrix(DType::f32, 300, 64, [](auto, auto) { return 1; }));
  EXPECT_EQ(element(c.host(), 299, 299), fine);
}

TEST_P(Correctness, AVeryLongKIsSplitAndItsEpilogueAppliedOnce) {
  Trial trial(context(), adapted({.m = 4,
                                  .n = 6,
                                  .k = 300000,
                                  .c_type = DType::f32,
                                  .values = Values::small_integers,
                                  .bias = DType::f32,
                                  .residual = DType::f32,
                                  .residual_is_c = true}));
  if (context().device().units > 1) {
    EXPECT_GT(plan(trial.problem(), context().device()).config.planes, 1);
  }
  for (const int most : {1, 2, 5, 1000}) {
    EXPECT_LE(plan(trial.problem({.split_k = most}), context().device()).config.splits(), most);
    EXPECT_EQ(trial.run({.split_k = most}), kRight);
  }
}

TEST_P(Correctness, EveryCodeOfEveryNarrowTypeIsReadExactly) {
  for (const DType type : kInputDTypes) {
    if (size_of(type) > 2 || !takes(type)) continue;
    const std::int64_t codes = std::int64_t{1} << (8 * size_of(type));
    MirroredMatrix weight = matrix(type, codes, 32, [](auto, auto) { return 0; });
    for (std::int64_t code = 0; code < codes; ++code)
      std::memcpy(weight.host().address(code, code % 32), &code, size_of(type));
    context().upload(weight.device_allocation(), weight.bytes().data(), weight.bytes().size());
    MirroredMatrix c = times_transposed(matrix(type, 1, 32, [](auto, auto) { return 1; }), weight);
    for (std::int64_t code = 0; code < codes; ++code) {
      ASSERT_THAT(element(c.host(), 0, code),
                  testing::NanSensitiveDoubleEq(element(weight.host(), code, code % 32) + 0.0))
          << name_of(type) << " " << code;
    }
  }
}

TEST_P(Correctness, ANanSpoilsOnlyItsOwnRow) {
  const MirroredMatrix a =
      matrix(narrow(), 5, 256, [](auto row, auto col) { return row == 2 && col == 200 ? NAN : 1; });
  MirroredMatrix c = times_transposed(a, matrix(narrow(), 24, 256, [](auto, auto) { return 1; }));
  for (int i = 0; i < 5 * 24; ++i)
    EXPECT_THAT(element(c.host(), i / 24, i % 24), testing::NanSensitiveDoubleEq(i / 24 == 2 ? NAN : 256));
}

TEST_P(Correctness, ALargeFirstProductDoesNotSwallowTheRest) {
  const auto value = [](std::int64_t, std::int64_t k) { return k == 0 ? 256 : 1; };
  for (const std::int64_t m : {1, 512}) {
    MirroredMatrix c = times_transposed(matrix(narrow(), m, 16384, value),
                                        matrix(narrow(), 128, 16384, value), {.split_k = 1});
    EXPECT_NEAR(element(c.host(), m - 1, 127), 81919, 81919 * 0.002);
  }
}

TEST_P(Correctness, LongPositiveSumsKeepTheirPrecision) {
  std::mt19937 random(5);
  const auto uniform = [&](std::int64_t, std::int64_t) {
    return std::uniform_real_distribution<float>()(random);
  };
  MirroredMatrix a = matrix(narrow(), 16, 16384, uniform);
  MirroredMatrix weight = matrix(narrow(), 16, 16384, uniform);
  MirroredMatrix c = times_transposed(a, weight, {.split_k = 1});
  for (int i = 0; i < 16 * 16; ++i) {
    const double exact =
        verify::dot(verify::row_of(a.host(), i / 16), verify::row_of(weight.host(), i % 16)).value;
    EXPECT_NEAR(element(c.host(), i / 16, i % 16), exact, exact * 6e-4);
  }
}

/// Hopper aligns the terms of an FP8 sum to the largest, and keeps 13 bits below that one's first. The worst
/// case is one large product in every 128, among products that are just too small to leave a bit.
TEST_P(Correctness, TheWorstCaseOfAShortAccumulatorIsWithinTheStatedBound) {
  constexpr double bound = 136 * 0x1p-13;
  for (const std::int64_t m : {1, 200}) {
    MirroredMatrix a = matrix(narrow(), m, 1024, [](auto, auto k) { return k % 128 == 0 ? 128 : 0.875F; });
    MirroredMatrix weight =
        matrix(narrow(), 64, 1024, [](auto, auto k) { return k % 128 == 0 ? 64 : 1.125F; });
    const double exact = 8 * (128 * 64 + 127 * 0.875 * 1.125);
    EXPECT_NEAR(element(times_transposed(a, weight).host(), m - 1, 63), exact, exact * bound);
  }
}

TEST_P(Correctness, AHugeScaleAndATinyOneDoNotOverflowOnTheWay) {
  const auto ones = [](auto, auto) { return 1; };
  for (const std::int64_t m : {1, 2, 300}) {
    for (const float of_a : {0x1p123F, 0x1p-123F}) {
      const MirroredMatrix tokens = matrix(DType::f32, m, 1, [&](auto, auto) { return of_a; });
      const MirroredMatrix channels = matrix(DType::f32, 1, 40, [&](auto, auto) { return 1 / of_a; });
      MirroredMatrix c = times_transposed(matrix(narrow(), m, 256, ones), matrix(narrow(), 40, 256, ones),
                                          {.scale_a = tokens.device(), .scale_b = channels.device()});
      EXPECT_EQ(element(c.host(), m - 1, 39), 256) << m << " rows, scale " << of_a;
    }
  }
}

TEST_P(Correctness, OneTokenIsScaledAsItIsAmongOthers) {
  const auto value = [](std::int64_t row, std::int64_t k) { return float((row + k * k) % 7 - 3); };
  const MirroredMatrix weight = matrix(narrow(), 64, 256, value);
  const MirroredMatrix channels =
      matrix(DType::f32, 1, 64, [](auto, auto n) { return 0.013F * float(n + 1); });
  const auto first_row_of = [&](std::int64_t m) {
    const MirroredMatrix tokens = matrix(DType::f32, m, 1, [](auto, auto) { return 0.37F; });
    MirroredMatrix c = times_transposed(matrix(narrow(), m, 256, value), weight,
                                        {.scale_a = tokens.device(), .scale_b = channels.device()});
    return verify::row_of(c.host(), 0);
  };
  EXPECT_EQ(first_row_of(1), first_row_of(2));
}

TEST_P(Correctness, MoreThanTwoToTheThirtyOneElements) {
  if (is_on_a_model()) GTEST_SKIP() << "too large for a software model";
  constexpr std::int64_t m = 32769;
  constexpr std::int64_t n = 65536;
  const MirroredMatrix a =
      matrix(narrow(), m, 16, [](auto row, auto k) { return k == 3 ? float(row % 7) : 0; });
  const MirroredMatrix weight = matrix(narrow(), n, 16, [](auto col, auto) { return float(col % 5); });
  const Buffer memory = context().allocate(m * n * sizeof(Bf16));
  const View c{memory.get(), DType::bf16, m, n};
  matmul(c, a.device(), weight.device().transposed(), context());
  std::vector<Bf16> row(n);
  for (const std::int64_t index : {m / 2 + 1, m - 2, m - 1}) {
    context().download(row.data(), c.address(index, 0), n * sizeof(Bf16));
    for (std::int64_t col = 0; col < n; ++col) ASSERT_EQ(to_float(row[col]), index % 7 * (col % 5));
  }
}

/// Only the rows are touched, so this reaches offsets of over 32 bits even on a software model.
TEST_P(Correctness, RowsThatLieGibibytesApart) {
  constexpr std::int64_t size = 80;
  const auto value = [](std::int64_t row, std::int64_t col) { return float((row * 3 + col) % 5); };
  // 64 rows span over 2 GiB; and then only all of them do.
  for (const std::int64_t pitch : {std::int64_t{28} << 20, std::int64_t{15} << 20}) {
    const Buffer memory = context().allocate(size * pitch * sizeof(F16));
    const View both{memory.get(), DType::f16, size, 2 * size, pitch};
    const View x = both.block(0, 0, size, size);
    const View c = both.block(0, size, size, size);
    std::vector<F16> line(size);
    for (std::int64_t row = 0; row < size; ++row) {
      for (std::int64_t col = 0; col < size; ++col) line[col] = from_float<F16>(value(row, col));
      context().upload(x.address(row, 0), line.data(), size * sizeof(F16));
    }
    for (const bool transposes : {false, true}) {
      matmul(c, x, transposes ? x.transposed() : x, context());
      context().download(line.data(), c.address(size - 1, 0), size * sizeof(F16));
      for (std::int64_t col = 0; col < size; ++col) {
        float wanted = 0;
        for (std::int64_t k = 0; k < size; ++k)
          wanted += value(size - 1, k) * (transposes ? value(col, k) : value(k, col));
        ASSERT_EQ(to_float(line[col]), wanted) << "column " << col << ", pitch " << pitch;
      }
    }
  }
}

TEST_P(Correctness, TheSameCallGivesTheSameBitsAtEveryPdlLevel) {
  Trial trial(context(), adapted({.m = 16, .n = 512, .k = 8192, .c_type = DType::f32}));
  std::vector<unsigned char> first;
  for (int run = 0; run < (is_on_a_model() ? 5 : 100); ++run) {
    trial.c().poison();
    trial.enqueue({.pdl = static_cast<Pdl>(run % 5), .constant_b = run % 2 == 0});
    trial.c().download();
    if (run == 0) first = trial.c().bytes();
    ASSERT_TRUE(trial.c().bytes() == first) << "run " << run;
  }
  EXPECT_EQ(trial.judge(), kRight);
}

TEST_P(Correctness, AReplayReadsNewScales) {
  MirroredMatrix one = matrix(narrow(), 8, 16, [](auto, auto) { return 1; });
  MirroredMatrix scale(context(), DType::f32, 1, 1);
  MirroredMatrix c(context(), DType::f16, 8, 8);
  const Replay replay = context().record([&](Stream stream) {
    matmul(c.device(), one.device(), one.device().transposed(), context(),
           {.scale_a = scale.device(), .scale_b = 0.5, .stream = stream});
  });
  for (const float value : {3.0F, -7.0F}) {
    scale.fill([&](auto, auto) { return value; });
    replay();
    c.download();
    EXPECT_EQ(element(c.host(), 7, 7), 8 * value);
  }
}

TEST_P(Correctness, ThreadsShareAContext) {
  std::vector<std::jthread> threads(6);
  for (int index = 0; index < std::ssize(threads); ++index) {
    threads[index] = std::jthread([this, index] {
      for (int m = 1; m < 200; m += 40) EXPECT_EQ(fault_in({m + index / 2, 328, 1040}), kRight);
    });
  }
}

TEST_P(Correctness, TheChecksThemselvesCatchFaults) {
  Trial trial(context(), adapted({.m = 5, .n = 9, .k = 300, .c_type = DType::f32}));
  EXPECT_THAT(trial.judge().value_or(""), HasSubstr("nan"));
  const float wrong = 1000;
  trial.enqueue();
  context().upload(trial.c().device().address(4, 8), &wrong, sizeof wrong);
  EXPECT_THAT(trial.judge().value_or(""), HasSubstr("c[4,8]"));
  trial.enqueue();
  context().upload(trial.c().device().address(4, 9), &wrong, sizeof wrong);
  EXPECT_THAT(trial.judge().value_or(""), HasSubstr("outside c"));
}

}  // namespace
}  // namespace matmux::test
