#include <cmath>
#include <limits>

#include "tests/fixtures.hpp"

namespace matmux::test {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class T>
class Narrow : public testing::Test {
 protected:
  static T of(u32 code) { return T{static_cast<decltype(T::bits)>(code)}; }
};

using NarrowTypes = testing::Types<E4m3, E5m2, E4m3Fnuz, E5m2Fnuz, F16, Bf16>;
TYPED_TEST_SUITE(Narrow, NarrowTypes);

TYPED_TEST(Narrow, EveryNumberFollowsTheFormatsFormula) {
  using T = TypeParam;
  for (u32 code = 0; code <= T::largest; ++code) {
    const int exponent = static_cast<int>(code >> T::mantissa_bits);
    const double fraction = std::ldexp(code % (1U << T::mantissa_bits), -T::mantissa_bits);
    const double value = std::ldexp(fraction + (exponent > 0 ? 1 : 0), std::max(exponent, 1) - T::bias);
    ASSERT_EQ(to_float(this->of(code)), value);
    if (T::is_fnuz && code == 0) continue;
    ASSERT_EQ(to_float(this->of(code | T::sign)), -value);
    ASSERT_EQ(from_float<T>(static_cast<float>(-value)).bits, code | T::sign);
  }
}

TYPED_TEST(Narrow, RoundsToNearestWithTiesToEven) {
  using T = TypeParam;
  for (u32 code = 0; code < T::largest; ++code) {
    const auto middle =
        static_cast<float>((double{to_float(this->of(code))} + to_float(this->of(code + 1))) / 2);
    ASSERT_EQ(from_float<T>(std::nextafter(middle, 0.0F)).bits, code);
    ASSERT_EQ(from_float<T>(middle).bits, code + code % 2);
    ASSERT_EQ(from_float<T>(std::nextafter(middle, kInfinity)).bits, code + 1);
  }
}

TYPED_TEST(Narrow, NanStaysNan) { EXPECT_TRUE(std::isnan(to_float(from_float<TypeParam>(std::nanf(""))))); }

TEST(Narrow, Fp8SaturatesAndWiderTypesOverflow) {
  EXPECT_EQ(to_float(from_float<E4m3>(1024)), 448);
  EXPECT_EQ(to_float(from_float<E4m3>(-kInfinity)), -448);
  EXPECT_EQ(to_float(from_float<E5m2>(1e6F)), 57344);
  EXPECT_EQ(to_float(from_float<F16>(65519)), 65504);
  EXPECT_EQ(to_float(from_float<F16>(65520)), kInfinity);
  EXPECT_EQ(to_float(from_float<Bf16>(std::numeric_limits<float>::max())), kInfinity);
}

TEST(Narrow, FnuzHasItsOwnBiasRangeAndNan) {
  EXPECT_EQ(to_float(E4m3Fnuz{0x38}), to_float(E4m3{0x38}) / 2);
  EXPECT_EQ(to_float(E5m2Fnuz{0x3c}), to_float(E5m2{0x3c}) / 2);
  EXPECT_EQ(to_float(from_float<E4m3Fnuz>(kInfinity)), 240);
  EXPECT_EQ(to_float(from_float<E5m2Fnuz>(-kInfinity)), -57344);
  EXPECT_TRUE(std::isnan(to_float(E4m3Fnuz{0x80})));
  for (const float tiny : {-0.0F, -1e-9F}) EXPECT_EQ(from_float<E5m2Fnuz>(tiny).bits, 0);
  EXPECT_EQ(parse_dtype("float8_e4m3fnuz"), DType::e4m3fnuz);
  EXPECT_EQ(parse_dtype("float8_e5m2fnuz"), DType::e5m2fnuz);
}

TEST(Convert, FollowsStridesAndScales) {
  const float from[] = {1, 2, 3, 4, 5, 6};
  Bf16 to[6] = {};
  convert(view(to, 3, 2), view(from, 2, 3).transposed(), 0.5F);
  std::vector<float> found;
  for (const Bf16 value : to) found.push_back(to_float(value));
  EXPECT_THAT(found, testing::ElementsAre(0.5, 2, 1, 2.5, 1.5, 3));
}

TEST(Convert, RefusesOtherShapesAndOverlap) {
  float values[8] = {};
  EXPECT_THAT(error_of([&] { convert(view(values, 1, 2), view(values + 4, 2, 1)); }),
              HasSubstr("must be (2,1), but it is (1,2)"));
  EXPECT_THAT(error_of([&] { convert(view(values, 2, 2), view(values + 3, 2, 2)); }),
              HasSubstr("must not overlap"));
}

}  // namespace
}  // namespace matmux::test
