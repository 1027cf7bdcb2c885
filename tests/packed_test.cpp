// Packed weights, on each device that has them.
#include <fmt/format.h>

#include <bit>
#include <cmath>
#include <random>

#include "tests/fixtures.hpp"
#include "verify/random_codes.hpp"

namespace matmux::test {
namespace {

using verify::element;
using Fill = std::function<float(std::int64_t, std::int64_t)>;

Fill all(float value) {
  return [value](auto, auto) { return value; };
}

/// For a matrix of bytes.
Fill bytes(int value) { return all(static_cast<Int8>(value)); }

class Packed : public OnEachDevice {
 protected:
  MirroredMatrix times(const MirroredMatrix& x, const PackedWeight& weight, const Options& options = {}) {
    MirroredMatrix c(context(), DType::f32, x.device().rows,
                     options.activation == Activation::swiglu ? weight.view.rows / 2 : weight.view.rows);
    matmul(c.device(), x.device(), weight.transposed(), context(), options);
    c.download();
    return c;
  }

  MirroredMatrix unpacked(const PackedWeight& weight, DType type = DType::f32) {
    MirroredMatrix values(context(), type, weight.view.rows, weight.view.cols, {}, 256);
    unpack(values.device(), weight.view, context());
    values.download();
    EXPECT_TRUE(values.surroundings_intact());
    return values;
  }

  /// No config, and then each kernel family's best, at a small M and at a large one.
  template <class Check>
  void for_each_family(DType type, const PackedWeight& weight, const Check& check) {
    for (const std::int64_t m : {1, 130}) {
      const MirroredMatrix x(context(), type, m, weight.view.cols),
          c(context(), DType::f32, m, weight.view.rows);
      std::vector<Family> seen;
      for (const Candidate& candidate :
           plan(Problem::of(c.device(), x.device(), weight.transposed()), context().device()).candidates) {
        if (!candidate.refusal.empty() || std::ranges::count(seen, candidate.config.family) > 0) continue;
        seen.push_back(candidate.config.family);
        SCOPED_TRACE(fmt::format("M = {}, {} by {}", m, name_of(type), name_of(candidate.config)));
        check(m, Options{.config = candidate.config});
      }
    }
  }

  void expect_sum(DType type, float x, const PackedWeight& weight, double sum) {
    for_each_family(type, weight, [&](std::int64_t m, const Options& options) {
      EXPECT_EQ(element(times(matrix(type, m, weight.view.cols, all(x)), weight, options).host(), m - 1, 0),
                sum);
    });
  }

  PackedWeight uniform(Format format, std::int64_t k, int code, DType scale_type, const Fill& scale,
                       std::optional<int> zero = {}, float global = 1) {
    const std::int64_t groups = ceil_div(k, packing_of(format).scale_depth);
    const MirroredMatrix codes = matrix(DType::i8, 1, k / 2, bytes(code * 17)),
                         scales = matrix(scale_type, 1, groups, scale);
    const MirroredMatrix zeros = matrix(DType::i8, 1, groups, bytes(zero.value_or(0))),
                         globals = matrix(DType::f32, 1, 1, all(global));
    ConstCodes parts{codes.device(), scales.device()};
    if (zero) parts.zero = zeros.device();
    if (format == Format::nvfp4) parts.global_scale = globals.device();
    return pack_codes(parts, format, context());
  }

  /// BF16 values with the given bits.
  MirroredMatrix of_bits(std::int64_t n, std::int64_t k,
                         const std::function<u16(std::int64_t, std::int64_t)>& bits) {
    MirroredMatrix made(context(), DType::bf16, n, k);
    for (std::int64_t i = 0; i < n * k; ++i)
      *static_cast<u16*>(made.host().address(i / k, i % k)) = bits(i / k, i % k);
    context().upload(made.device_allocation(), made.bytes().data(), made.bytes().size());
    return made;
  }

  float normal() { return std::normal_distribution<float>(0, 0.02F)(random_); }

  std::mt19937 random_{7};
};

INSTANTIATE_TEST_SUITE_P(On, Packed, testing::Values("cpu", "cuda"),
                         [](const auto& test) { return test.param; });

TEST_P(Packed, ALongRowUsesAllItsScales) {
  expect_sum(DType::bf16, 1, uniform(Format::int4, 17408, 9, DType::f16, all(1)), 17408);
}

TEST_P(Packed, AZeroPointOfZero) {
  for (const DType type : {DType::bf16, DType::f16, DType::e4m3})
    expect_sum(type, 1, uniform(Format::int4, 128, 3, DType::f16, all(0.5F), 0), 192);
}

TEST_P(Packed, NothingOverflowsBeforeTheGlobalScale) {
  expect_sum(DType::f16, 16, uniform(Format::nvfp4, 128, 7, DType::e4m3, all(8), {}, 0x1p-10F), 96);
  expect_sum(DType::f16, 1, uniform(Format::nvfp4, 16, 1, DType::e4m3, all(0x1p-9F), {}, 0x1p10F), 16);
  expect_sum(DType::bf16, 1, uniform(Format::nvfp4, 16, 7, DType::e4m3, all(-448), {}, 1), -16 * 6 * 448);
}

TEST_P(Packed, AScaleBeyondTheRangeOfFp16) {
  expect_sum(DType::f16, 1024, uniform(Format::mxfp4, 32, 6, DType::i8, bytes(110)), 1);
  for (const DType type : {DType::f16, DType::bf16}) {
    for (const int exponent : {-127, -60, 5, 100}) {
      expect_sum(type, 1, uniform(Format::mxfp4, 32, 6, DType::i8, bytes(127 + exponent)),
                 std::ldexp(128, exponent));
      expect_sum(type, 1, uniform(Format::int4, 128, 9, DType::f32, all(std::ldexp(1.0F, exponent))),
                 std::ldexp(128, exponent));
    }
  }
}

TEST_P(Packed, ATinyGroupCountsBesideAHugeOne) {
  for (const int apart : {10, 24, 25, 60, 200}) {
    const PackedWeight weight = uniform(Format::mxfp4, 64, 1, DType::i8, [&](auto, auto group) {
      return static_cast<Int8>(group == 0 ? 220 : 220 - apart);
    });
    for (const DType type : {DType::f16, DType::bf16}) {
      for_each_family(type, weight, [&](std::int64_t m, const Options& options) {
        const MirroredMatrix x = matrix(type, m, 64, [](auto, auto k) { return k == 40 ? 2 : 0; });
        EXPECT_EQ(element(times(x, weight, options).host(), 0, 0), std::ldexp(1.0, 93 - apart)) << apart;
      });
    }
  }
}

TEST_P(Packed, AWeightIsRoundedOnceWhateverItsScalesType) {
  for (const DType scale_type : {DType::bf16, DType::f16}) {
    verify::RandomCodes codes(context(), packing_of(Format::int4, 32, scale_type, true), 32, 80, 128, false,
                              random_);
    const PackedWeight weight = codes.pack(context());
    for (const DType type : {DType::bf16, DType::f16}) {
      for_each_family(type, weight, [&](std::int64_t m, const Options& options) {
        MirroredMatrix c = times(
            matrix(type, m, 128, [](auto row, auto k) { return row % 128 == k ? 1 : 0; }), weight, options);
        for (std::int64_t i = 0; i < m * 80; ++i) {
          const float exact = codes.value(i % 80, i / 80 % 128);
          const float once =
              type == DType::bf16 ? to_float(from_float<Bf16>(exact)) : to_float(from_float<F16>(exact));
          ASSERT_THAT(element(c.host(), i / 80, i % 80), testing::AnyOf(exact, once));
        }
      });
    }
  }
}

TEST_P(Packed, PaddingDoesNotMoveTheEndOfTheGate) {
  const MirroredMatrix wide = matrix(DType::f32, 6, 32, [](auto n, auto k) {
    return k != 0 ? 0 : n < 3 ? 4 : float(n - 2);
  });
  MirroredMatrix c = times(matrix(DType::bf16, 1, 32, all(5)), pack(wide.device(), Format::mxfp4, context()),
                           {.activation = Activation::swiglu});
  for (int i = 0; i < 3; ++i) EXPECT_NEAR(element(c.host(), 0, i), 100 * (i + 1), 1e-3);
}

TEST_P(Packed, CodesAndValuesComeBackUnchanged) {
  const std::pair<Packing, std::int64_t> forms[] = {{packing_of(Format::int4), 128},
                                                    {packing_of(Format::int4, 96, DType::f32, true), 96},
                                                    {packing_of(Format::int4, 256, DType::f16, true), 256},
                                                    {packing_of(Format::int4), 1000},
                                                    {packing_of(Format::mxfp4), 32},
                                                    {packing_of(Format::nvfp4), 16}};
  for (const auto& [packing, group] : forms) {
    for (const std::int64_t k : {2, 190, 330}) {
      SCOPED_TRACE(fmt::format("{} in groups of {}, K = {}", name_of(packing.format), group, k));
      verify::RandomCodes codes(context(), packing, group, 19, k, false, random_);
      const PackedWeight weight = codes.pack(context());
      const std::int64_t groups = ceil_div(k, group);
      const MirroredMatrix nibbles(context(), DType::i8, 19, k / 2),
          scale(context(), packing.scale_type, 19, groups);
      const MirroredMatrix zero(context(), DType::i8, 19, groups), global(context(), DType::f32, 1, 19);
      Codes back{nibbles.device(), scale.device()};
      if (packing.has_zeros) back.zero = zero.device();
      if (packing.format == Format::nvfp4) back.global_scale = global.device();
      unpack_codes(back, weight.view, context());
      const PackedWeight again = pack_codes({back.codes, back.scale, back.zero, back.global_scale},
                                            packing.format, context(), {.group = group});

      std::vector<char> first(weight.bytes), second(again.bytes);
      context().download(first.data(), weight.memory.get(), first.size());
      context().download(second.data(), again.memory.get(), second.size());
      EXPECT_EQ(first, second);
      MirroredMatrix values = unpacked(weight);
      for (std::int64_t i = 0; i < 19 * k; ++i)
        ASSERT_EQ(element(values.host(), i / k, i % k), codes.value(i / k, i % k));
    }
  }
}

TEST_P(Packed, AWideWeightIsRoundedToNearest) {
  // Half of the widest gap between values, over the largest magnitude of a group. MXFP4's scale may be twice
  // too big.
  for (const auto& [format, share] :
       {std::pair(Format::int4, 0.0672), std::pair(Format::mxfp4, 0.25), std::pair(Format::nvfp4, 0.178)}) {
    for (const DType type : {DType::bf16, DType::f16, DType::f32}) {
      MirroredMatrix wide = matrix(type, 21, 300, [&](auto n, auto) { return n == 5 ? 0 : normal(); });
      MirroredMatrix values = unpacked(pack(wide.device(), format, context()));
      const int group = packing_of(format).scale_depth;
      for (int i = 0; i < 21 * 300; ++i) {
        const int n = i / 300, k = i % 300;
        double peak = 0;
        for (int j = k / group * group; j < std::min(k / group * group + group, 300); ++j)
          peak = std::max(peak, std::abs(element(wide.host(), n, j)));
        ASSERT_NEAR(element(values.host(), n, k), element(wide.host(), n, k), peak * share)
            << name_of(format) << " from " << name_of(type);
      }
    }
  }
}

TEST_P(Packed, ItTakesLittleMoreMemoryThanItsCheckpoint) {
  const MirroredMatrix wide = matrix(DType::bf16, 64, 2880, [&](auto, auto) { return normal(); });
  for (const auto& [format, bits] :
       {std::pair(Format::int4, 4.125), std::pair(Format::mxfp4, 4.25), std::pair(Format::nvfp4, 4.5)})
    EXPECT_LT(pack(wide.device(), format, context()).bytes, 1.02 * 64 * 2880 * bits / 8) << name_of(format);
  EXPECT_LT(pack(wide.device(), Format::lossless, context()).bytes, 0.76 * 64 * 2880 * 2);
}

TEST_P(Packed, LosslessReturnsEveryBit) {
  constexpr u16 rare[] = {0x0000, 0x8000, 0x0001, 0x807f, 0x7f80, 0xff80, 0x7fc1, 0xff81, 0x7f7f, 0x0080};
  const MirroredMatrix wide = of_bits(256, 1088, [&](auto n, auto k) {
    return random_() % 4000 == 0 || (n == 3 && k < 10) ? rare[k % 10] : from_float<Bf16>(normal()).bits;
  });
  const PackedWeight weight = pack(wide.device(), Format::lossless, context());
  EXPECT_TRUE(weight.view.is_packed());
  MirroredMatrix back(context(), DType::bf16, 256, 1088);
  unpack(back.device(), weight.view, context());
  back.download();
  EXPECT_EQ(back.bytes(), wide.bytes());
}

TEST_P(Packed, LosslessMultipliesRareWeightsRightly) {
  const MirroredMatrix wide = matrix(DType::bf16, 64, 320, [&](auto n, auto k) {
    return k != 300 || n > 2 ? normal() : n == 0 ? 0x1p-100F : n == 1 ? INFINITY : NAN;
  });
  const PackedWeight weight = pack(wide.device(), Format::lossless, context());
  ASSERT_TRUE(weight.view.is_packed());
  for_each_family(DType::bf16, weight, [&](std::int64_t m, const Options& options) {
    MirroredMatrix c =
        times(matrix(DType::bf16, m, 320, [](auto, auto k) { return k == 300 ? 3 : 0; }), weight, options);
    EXPECT_EQ(element(c.host(), m - 1, 0), 0x3p-100);
    EXPECT_EQ(element(c.host(), m - 1, 1), INFINITY);
    EXPECT_TRUE(std::isnan(element(c.host(), m - 1, 2)));
    EXPECT_TRUE(std::isfinite(element(c.host(), m - 1, 3)));
  });
}

TEST_P(Packed, APrunedWeightStaysPlain) {
  MirroredMatrix wide = matrix(DType::bf16, 32, 256, [&](auto, auto k) { return k % 2 == 0 ? 0 : normal(); });
  const PackedWeight weight = pack(wide.device(), Format::lossless, context());
  EXPECT_FALSE(weight.view.is_packed());
  EXPECT_EQ(weight.bytes, 32 * 256 * 2);
  EXPECT_EQ(verify::row_of(unpacked(weight, DType::bf16).host(), 31), verify::row_of(wide.host(), 31));
}

TEST_P(Packed, EachOfABatchIsPackedApart) {
  const MirroredMatrix wide =
      matrix(DType::bf16, 96, 256, [&](auto n, auto) { return normal() * float(1 << n / 32 * 4); });
  const ConstView whole = wide.device();
  for (const Format format : {Format::int4, Format::mxfp4, Format::nvfp4, Format::lossless}) {
    PackedWeight batch = pack(
        {whole.data, whole.type, 32, 256, whole.row_stride, 1, 3, 32 * whole.row_stride}, format, context());
    batch.view = batch.view.matrix(2);
    const DType type = format == Format::lossless ? DType::bf16 : DType::f32;
    EXPECT_EQ(unpacked(batch, type).bytes(),
              unpacked(pack(whole.block(64, 0, 32, 256), format, context()), type).bytes())
        << name_of(format);
  }
}

TEST_P(Packed, MistakesAreNamed) {
  const MirroredMatrix wide = matrix(DType::bf16, 16, 128, all(1)), x = matrix(DType::bf16, 4, 128, all(1));
  const MirroredMatrix c(context(), DType::f32, 4, 16);
  const PackedWeight weight = pack(wide.device(), Format::mxfp4, context());
  const auto multiplying = [&](const ConstView& a, const ConstView& b, const Options& options = {}) {
    return error_of([&] { matmul(c.device().block(0, 0, 4, b.cols), a, b, context(), options); });
  };
  EXPECT_THAT(multiplying(x.device(), weight.transposed(), {.scale_b = 2}), HasSubstr("has its own scales"));
  EXPECT_THAT(multiplying(x.device(), weight.transposed().block(0, 0, 128, 8)), HasSubstr("must be whole"));
  EXPECT_THAT(multiplying(matrix(DType::e4m3, 4, 128, all(1)).device(), weight.transposed()),
              HasSubstr("a is e4m3 and b is mxfp4"));
  EXPECT_THAT(multiplying(weight.view, wide.device().transposed()), HasSubstr("a cannot be a packed weight"));

  const auto packing = [&](const ConstView& view, Format format, const PackOptions& options = {}) {
    return error_of([&] { pack(view, format, context(), options); });
  };
  EXPECT_THAT(packing(wide.device(), Format::int4, {.group = 48}), HasSubstr("a multiple of 32"));
  EXPECT_THAT(packing(wide.device(), Format::nvfp4, {.group = 32}), HasSubstr("nvfp4's group is 16"));
  EXPECT_THAT(packing(wide.device().block(0, 0, 16, 33), Format::int4), HasSubstr("even K"));
  EXPECT_THAT(packing(c.device(), Format::lossless), HasSubstr("must be bf16"));
  for (const Format format : {Format::int4, Format::mxfp4, Format::nvfp4}) {
    for (const float bad : {INFINITY, NAN})
      EXPECT_THAT(
          packing(matrix(DType::f32, 2, 64, [&](auto, auto k) { return k == 9 ? bad : 1; }).device(), format),
          HasSubstr("Inf or NaN"));
  }
  EXPECT_THAT(error_of([&] { uniform(Format::mxfp4, 32, 1, DType::i8, bytes(255)); }),
              HasSubstr("a scale is Inf or NaN"));
  EXPECT_THAT(error_of([&] { uniform(Format::int4, 32, 1, DType::f16, all(1), 16); }),
              HasSubstr("from 0 to 15, but one is 16"));
}

TEST(PackedWeights, AreRefusedByNameWhereThereIsNoKernel) {
  const Problem problem =
      Problem::packed(16, 4096, 4096, DType::bf16, DType::bf16).with(packing_of(Format::int4));
  for (const char* name : {"mi300x", "m5"})
    EXPECT_THAT(error_of([&] { plan(problem, target(name)); }), HasSubstr("takes no packed weights"));
  for (const char* name : {"a100", "b200"})
    EXPECT_EQ(plan(problem, target(name)).config.family, Family::sm80_general);
  EXPECT_EQ(backend_of(plan(problem, target("h100")).config.family), "sm90");
}

}  // namespace
}  // namespace matmux::test
