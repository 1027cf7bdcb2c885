#include <cmath>

#include "tests/fixtures.hpp"

namespace matmux::test {
namespace {

using verify::element;

/// Its values are chosen so that quantising x loses nothing, and every sum is exact.
class Linear : public OnEachDevice {
 protected:
  static constexpr std::int64_t kM = 5, kN = 136, kK = 264;

  void SetUp() override {
    OnEachDevice::SetUp();
    if (!IsSkipped() && !HasFailure() && !takes(DType::i8)) GTEST_SKIP() << "the device takes no 8-bit type";
  }

  static float small(std::int64_t row, std::int64_t col) { return float((row * 7 + col * 3) % 5 - 2); }

  /// Each group of each row peaks at the largest INT8, times `scale`.
  MirroredMatrix input(float scale) {
    return matrix(DType::bf16, kM, kK,
                  [=](auto row, auto k) { return scale * (k % 128 == row ? 127 : small(row, k)); });
  }

  /// `real(n, k)` is the weight that the layer stands for.
  void expect_product(MirroredMatrix& x, const ConstView& weight, const LinearOptions& options,
                      const std::function<double(std::int64_t, std::int64_t)>& real, double tolerance = 0) {
    MirroredMatrix y(context(), DType::f32, kM, kN, {}, 64);
    linear(y.device(), x.device(), weight, context(), options);
    y.download();
    EXPECT_TRUE(y.surroundings_intact());
    for (std::int64_t i = 0; i < kM * kN; ++i) {
      double wanted = 0, magnitude = 0;
      for (std::int64_t k = 0; k < kK; ++k) {
        const double term = element(x.host(), i / kN, k) * real(i % kN, k);
        wanted += term;
        magnitude += std::abs(term);
      }
      ASSERT_NEAR(element(y.host(), i / kN, i % kN), wanted, tolerance * magnitude) << i;
    }
  }
};

MATMUX_ON_EACH_DEVICE(Linear);

TEST_P(Linear, TakesScalesAsCheckpointsHoldThem) {
  MirroredMatrix x = input(0.25F), weight = matrix(DType::i8, kN, kK, small);
  const std::tuple<int, int, DType> forms[] = {
      {1, 1, DType::f32}, {kN, 1, DType::f32}, {kN, 1, DType::bf16}, {2, 3, DType::f32}, {2, 3, DType::f16}};
  for (const auto& [rows, cols, type] : forms) {
    SCOPED_TRACE(testing::Message() << rows << "x" << cols << " " << name_of(type));
    MirroredMatrix scale = matrix(type, rows, cols, [](auto n, auto k) { return 1 << (n + 2 * k) % 3; });
    const int lines_a_scale = rows == kN ? 1 : 128;
    const auto real = [&, size = std::pair(rows, cols)](std::int64_t n, std::int64_t k) {
      return small(n, k) * element(scale.host(), n / lines_a_scale % size.first, k / 128 % size.second);
    };
    expect_product(x, weight.device(), {.weight_scale = scale.device()}, real);
  }
}

TEST_P(Linear, AStaticScaleSaturatesTheInput) {
  MirroredMatrix x = input(1), weight = matrix(DType::i8, kN, kK, small);
  MirroredMatrix one = matrix(DType::f32, 1, 1, [](auto, auto) { return 1; });
  for (const DType type : {DType::f32, DType::bf16}) {
    MirroredMatrix half = matrix(type, 1, 1, [](auto, auto) { return 0.5F; });
    MirroredMatrix y(context(), DType::f32, kM, kN);
    linear(y.device(), x.device(), weight.device(), context(),
           {.weight_scale = one.device(), .input_scale = half.device()});
    y.download();
    double wanted = 0;
    for (std::int64_t k = 0; k < kK; ++k) wanted += std::min(element(x.host(), 2, k), 63.5) * small(4, k);
    EXPECT_EQ(element(y.host(), 2, 4), wanted);
  }
}

TEST_P(Linear, QuantizesOnlyForAnEightBitWeightUnlessAsked) {
  MirroredMatrix x = input(1), wide = matrix(DType::bf16, kN, kK, small);
  expect_product(x, wide.device(), {}, small);
  if (context().device().platform == Platform::hip) return;  // which takes no mixed types

  // E4M3 cannot hold both 127 and 1 under one scale, so only an x that stays as it is gives exact sums.
  MirroredMatrix codes = matrix(DType::e4m3, kN, kK, small);
  MirroredMatrix one = matrix(DType::f32, 1, 1, [](auto, auto) { return 1; });
  expect_product(x, codes.device(), {.weight_scale = one.device(), .quantize_input = false}, small);
  expect_product(x, codes.device(), {.weight_scale = one.device()}, small, 1.0 / 16);

  const PackedWeight packed = pack(wide.device(), Format::int4, context());
  MirroredMatrix values(context(), DType::f32, kN, kK);
  unpack(values.device(), packed.view, context());
  values.download();
  const auto real = [&](std::int64_t n, std::int64_t k) { return element(values.host(), n, k); };
  expect_product(x, packed.view, {}, real, 1.0 / 256);
  expect_product(x, packed.view, {.quantize_input = true}, real, 1.0 / 16);
}

TEST_P(Linear, MistakesAreNamed) {
  MirroredMatrix x = input(1), weight = matrix(DType::i8, kN, kK, small);
  MirroredMatrix wide(context(), DType::bf16, kN, kK), y(context(), DType::bf16, kM, kN);
  MirroredMatrix row(context(), DType::f32, 1, kN), one(context(), DType::f32, 1, 1);
  const auto error = [&](const ConstView& stored, const LinearOptions& options) {
    return error_of([&] { linear(y.device(), x.device(), stored, context(), options); });
  };
  EXPECT_THAT(error(weight.device(), {}), HasSubstr("a weight in i8 needs its weight_scale"));
  EXPECT_THAT(error(wide.device().transposed(), {}), HasSubstr("they are (5,264) and (264,136)"));
  EXPECT_THAT(error(weight.device(), {.weight_scale = row.device()}),
              HasSubstr("(136,1) per channel or (2,3) per block, but it is (1,136)"));
  EXPECT_THAT(error(wide.device(), {.input_scale = one.device()}), HasSubstr("an x that is quantised"));
  EXPECT_THAT(error(wide.device(), {.quantize_input = true}), HasSubstr("only for a quantised weight"));
}

}  // namespace
}  // namespace matmux::test
