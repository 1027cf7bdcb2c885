// The shared correctness suite: written once, and run on every back end that is present.
#include <cmath>
#include <cstring>
#include <random>
#include <thread>

#include "bench/selftest.hpp"
#include "tests/fixtures.hpp"

namespace matmux::test {
namespace {

using bench::element;
using bench::Placement;

class Correctness : public DeviceTest, public testing::WithParamInterface<const char*> {
 protected:
  void SetUp() override { open(GetParam()); }

  std::optional<std::string> fault_in(const Case& spec) { return Trial(context(), spec).run(); }

  /// A row-major matrix on the device.
  Mirrored matrix(DType type, std::int64_t rows, std::int64_t cols,
                  const std::function<float(std::int64_t, std::int64_t)>& value) {
    Mirrored made(context(), type, rows, cols);
    made.fill(value);
    return made;
  }

  Mirrored times_transposed(const Mirrored& a, const Mirrored& weight, const Options& options = {}) {
    Mirrored c(context(), DType::f32, a.device().rows, weight.device().rows);
    matmul(c.device(), a.device(), weight.device().transposed(), context(), options);
    c.download();
    return c;
  }
};

INSTANTIATE_TEST_SUITE_P(On, Correctness, testing::Values("cpu", "cuda"),
                         [](const auto& test) { return test.param; });

TEST_P(Correctness, EveryConfigInTheCatalogue) {
  for (const bench::Verdict& verdict : bench::selftest(context(), catalogue(context().device()), false)) {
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

  Mirrored c(context(), DType::f32, 2, 2);
  matmul(c.device(), {nullptr, DType::e4m3, 2, 0}, {nullptr, DType::e4m3, 0, 2}, context());
  c.download();
  EXPECT_EQ(element(c.host(), 1, 1), 0);
}

TEST_P(Correctness, ViewsAndMisalignedPointers) {
  for (Placement Case::*operand : {&Case::a, &Case::b, &Case::c}) {
    Case corner{512, 512, 512};
    (corner.*operand).padding = 512;
    EXPECT_EQ(fault_in(corner), kRight);
    Case misaligned{40, 136, 272};
    (misaligned.*operand).offset = 1;
    EXPECT_EQ(fault_in(misaligned), kRight);
  }
}

TEST_P(Correctness, RandomTypesLayoutsAndShapes) {
  std::mt19937 random(11);
  const auto below = [&](int limit) { return static_cast<std::int64_t>(random() % limit); };
  const auto extent = [&](int largest) { return 1 + below(1 + static_cast<int>(below(largest))); };
  const auto any_placement = [&] {
    return Placement{below(2) == 0, below(2) == 0, below(4) == 0, below(3), below(3), 1 + below(4) / 3};
  };
  std::vector<Trial> trials;
  std::vector<Problem> problems;
  for (unsigned seed = 0; seed < 300; ++seed) {
    const bool is_tuned_case = seed % 2 == 0;
    const DType input = is_tuned_case ? DType::e4m3 : kDTypes[below(5)];
    Case spec{extent(400),
              extent(700),
              extent(1500),
              input,
              is_fp8(input) && !is_tuned_case ? kDTypes[below(2)] : input,
              kOutputDTypes[below(3)]};
    spec.values = below(2) == 0 ? Values::normal : Values::small_integers;
    spec.seed = seed;
    if (!is_tuned_case) std::tie(spec.a, spec.b) = std::tuple(any_placement(), any_placement());
    if (below(2) == 0) spec.c = any_placement();
    problems.push_back(trials.emplace_back(context(), spec).problem());
  }
  context().prepare(problems);
  for (std::size_t seed = 0; seed < trials.size(); ++seed) {
    EXPECT_EQ(trials[seed].run(), kRight) << "seed " << seed << ": " << describe(problems[seed]);
  }
}

TEST_P(Correctness, EveryCodeOfEveryNarrowTypeIsReadExactly) {
  for (const DType type : {DType::e4m3, DType::e5m2, DType::f16, DType::bf16}) {
    const std::int64_t codes = std::int64_t{1} << (8 * size_of(type));
    Mirrored weight = matrix(type, codes, 32, [](auto, auto) { return 0; });
    for (std::int64_t code = 0; code < codes; ++code)
      std::memcpy(weight.host().address(code, code % 32), &code, size_of(type));
    context().upload(weight.device_allocation(), weight.bytes().data(), weight.bytes().size());
    Mirrored c = times_transposed(matrix(type, 1, 32, [](auto, auto) { return 1; }), weight);
    for (std::int64_t code = 0; code < codes; ++code) {
      ASSERT_THAT(element(c.host(), 0, code),
                  testing::NanSensitiveDoubleEq(element(weight.host(), code, code % 32) + 0.0))
          << name_of(type) << " " << code;
    }
  }
}

TEST_P(Correctness, ANanSpoilsOnlyItsOwnRow) {
  const Mirrored a =
      matrix(DType::e4m3, 5, 256, [](auto row, auto col) { return row == 2 && col == 200 ? NAN : 1; });
  Mirrored c = times_transposed(a, matrix(DType::e4m3, 24, 256, [](auto, auto) { return 1; }));
  for (int i = 0; i < 5 * 24; ++i)
    EXPECT_THAT(element(c.host(), i / 24, i % 24), testing::NanSensitiveDoubleEq(i / 24 == 2 ? NAN : 256));
}

TEST_P(Correctness, ALargeFirstProductDoesNotSwallowTheRest) {
  const auto value = [](std::int64_t, std::int64_t k) { return k == 0 ? 256 : 1; };
  for (const std::int64_t m : {1, 512}) {
    Mirrored c = times_transposed(matrix(DType::e4m3, m, 16384, value),
                                  matrix(DType::e4m3, 128, 16384, value), {.split_k = 1});
    EXPECT_NEAR(element(c.host(), m - 1, 127), 81919, 81919 * 0.002);
  }
}

TEST_P(Correctness, LongPositiveSumsKeepTheirPrecision) {
  std::mt19937 random(5);
  const auto uniform = [&](std::int64_t, std::int64_t) {
    return std::uniform_real_distribution<float>()(random);
  };
  Mirrored a = matrix(DType::e4m3, 16, 16384, uniform);
  Mirrored weight = matrix(DType::e4m3, 16, 16384, uniform);
  Mirrored c = times_transposed(a, weight, {.split_k = 1});
  for (int i = 0; i < 16 * 16; ++i) {
    const double exact =
        bench::dot(bench::row_of(a.host(), i / 16), bench::row_of(weight.host(), i % 16), 1).value;
    EXPECT_NEAR(element(c.host(), i / 16, i % 16), exact, exact * 6e-4);
  }
}

TEST_P(Correctness, MoreThanTwoToTheThirtyOneElements) {
  constexpr std::int64_t m = 32769;
  constexpr std::int64_t n = 65536;
  const Mirrored a = matrix(DType::e4m3, m, 16, [](auto row, auto k) { return k == 3 ? float(row % 7) : 0; });
  const Mirrored weight = matrix(DType::e4m3, n, 16, [](auto col, auto) { return float(col % 5); });
  const Buffer memory = context().allocate(m * n * sizeof(Bf16));
  const View c{memory.get(), DType::bf16, m, n};
  matmul(c, a.device(), weight.device().transposed(), context());
  std::vector<Bf16> row(n);
  for (const std::int64_t index : {m / 2 + 1, m - 2, m - 1}) {
    context().download(row.data(), c.address(index, 0), n * sizeof(Bf16));
    for (std::int64_t col = 0; col < n; ++col) ASSERT_EQ(to_float(row[col]), index % 7 * (col % 5));
  }
}

TEST_P(Correctness, TheSameCallGivesTheSameBitsAtEveryPdlLevel) {
  Trial trial(context(), {.m = 16, .n = 512, .k = 8192, .c_type = DType::f32});
  std::vector<unsigned char> first;
  for (int run = 0; run < 100; ++run) {
    trial.c().poison();
    trial.enqueue({.pdl = static_cast<Pdl>(run % 5), .constant_b = run % 2 == 0});
    trial.c().download();
    if (run == 0) first = trial.c().bytes();
    ASSERT_TRUE(trial.c().bytes() == first) << "run " << run;
  }
  EXPECT_EQ(trial.judge(), kRight);
}

TEST_P(Correctness, AReplayReadsNewScales) {
  Mirrored one = matrix(DType::e4m3, 8, 16, [](auto, auto) { return 1; });
  Mirrored scale(context(), DType::f32, 1, 1);
  Mirrored c(context(), DType::f16, 8, 8);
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
  Trial trial(context(), {.m = 5, .n = 9, .k = 300, .c_type = DType::f32});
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
