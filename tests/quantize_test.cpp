#include <cmath>
#include <random>

#include "tests/fixtures.hpp"

namespace matmux::test {
namespace {

using verify::element;
using verify::Placement;

class Quantize : public OnEachDevice {
 protected:
  void SetUp() override {
    OnEachDevice::SetUp();
    if (!IsSkipped() && !HasFailure() && !takes(DType::i8)) GTEST_SKIP() << "the device takes no 8-bit type";
  }

  MirroredMatrix scales_for(Granularity granularity, std::int64_t m, std::int64_t k,
                            const Placement& placement = {}) {
    return {context(),
            DType::f32,
            granularity == Granularity::tensor ? 1 : m,
            granularity == Granularity::group ? ceil_div(k, 128) : 1,
            placement,
            64};
  }

  void run(MirroredMatrix& q, MirroredMatrix& scale, const MirroredMatrix& x,
           const QuantizeOptions& options) {
    quantize(q.device(), scale.device(), x.device(), context(), options);
    q.download();
    scale.download();
    EXPECT_TRUE(q.surroundings_intact() && scale.surroundings_intact());
  }
};

MATMUX_ON_EACH_DEVICE(Quantize);

std::vector<double> normalised(const ConstView& x, std::int64_t row, const std::optional<ConstView>& weight,
                               double epsilon) {
  std::vector<double> values = verify::row_of(x, row);
  const double rms = std::sqrt(verify::dot(values, values).value / double(x.cols) + epsilon);
  for (std::int64_t k = 0; weight && k < x.cols; ++k) values[k] *= element(*weight, 0, k) / rms;
  return values;
}

/// Each scale must be its elements' largest magnitude over the type's, and each element the nearest to x /
/// scale.
void expect_quantised(const ConstView& q, const ConstView& scale, const std::vector<std::vector<double>>& x,
                      bool is_static) {
  const double largest = q.type == DType::e4m3       ? 448
                         : q.type == DType::e4m3fnuz ? 240
                         : is_fp8(q.type)            ? 57344
                                                     : 127;
  const auto tolerance =
      verify::Tolerance::rounding(Problem{.ops = {.out = q.type == DType::i8 ? DType::f32 : q.type}}, false);
  std::vector<double> peaks(scale.rows * scale.cols);
  for (std::int64_t i = 0; i < q.rows * q.cols; ++i) {
    const std::int64_t m = i / q.cols;
    const std::int64_t k = i % q.cols;
    const std::int64_t at = m % scale.rows * scale.cols + k / 128 % scale.cols;
    peaks[at] = std::max(peaks[at], std::abs(x[m][k]));
    const double wanted = x[m][k] / element(scale, at / scale.cols, at % scale.cols);
    if (q.type == DType::i8) {
      ASSERT_NEAR(element(q, m, k), std::clamp(wanted, -128.0, 127.0), 0.501);
    } else {
      ASSERT_EQ(tolerance.judge(element(q, m, k), {wanted, 0, 4 * std::abs(wanted)}, m, k), kRight);
    }
  }
  for (std::int64_t at = 0; at < std::ssize(peaks) && !is_static; ++at) {
    ASSERT_NEAR(element(scale, at / scale.cols, at % scale.cols), peaks[at] / largest,
                1e-5 * peaks[at] / largest + 1e-37);
  }
}

TEST_P(Quantize, RandomFormsShapesAndLayouts) {
  constexpr std::array inputs{DType::bf16, DType::f16, DType::f32};
  constexpr std::array outputs{DType::e4m3, DType::e5m2, DType::i8, DType::e4m3fnuz, DType::e5m2fnuz};
  std::mt19937 random(13);
  const auto below = [&](int limit) { return static_cast<std::int64_t>(random() % limit); };
  const auto normal = [&](std::int64_t, std::int64_t) {
    return std::normal_distribution<float>(0, 3)(random);
  };
  for (int round = 0; round < 32; ++round) {
    SCOPED_TRACE(round);
    const bool is_aligned = round / 8 % 2 == 0;
    const std::int64_t m = round % 7 == 0 ? 1 : 1 + below(round % 3 == 0 ? 200 : 9);
    const std::int64_t k = round_up(1 + below(m < 10 ? 40000 : 1500), is_aligned ? 8 : 1);
    const Placement placement = is_aligned ? Placement{} : Placement{below(2) == 0, true, false, 1, 1};
    QuantizeOptions options{.granularity = static_cast<Granularity>(round % 4 % 3),
                            .static_scale = round % 4 == 3,
                            .epsilon = 0.5F};

    MirroredMatrix x(context(), inputs[below(3)], m, k, placement);
    MirroredMatrix weight(context(), inputs[below(3)], 1, k, placement);
    MirroredMatrix q(context(), outputs[below(outputs.size())], m, k, placement, 64);
    MirroredMatrix scale = scales_for(options.granularity, m, k, {.transposed = below(2) == 0});
    x.fill(normal);
    weight.fill(normal);
    if (options.static_scale) scale.fill([](auto, auto) { return 0.02F; });
    if (round / 4 % 2 == 1) options.norm_weight = weight.device();
    run(q, scale, x, options);

    std::vector<std::vector<double>> wanted(m);
    for (std::int64_t row = 0; row < m; ++row) {
      wanted[row] = normalised(x.host(), row,
                               options.norm_weight ? std::optional<ConstView>(weight.host()) : std::nullopt,
                               options.epsilon);
    }
    expect_quantised(q.host(), scale.host(), wanted, options.static_scale);
  }
}

TEST_P(Quantize, AResidualIsAddedOnceAndStored) {
  constexpr std::array types{DType::bf16, DType::f16, DType::f32};
  std::mt19937 random(19);
  const auto normal = [&](std::int64_t, std::int64_t) { return std::normal_distribution<float>()(random); };
  for (int round = 0; round < 12; ++round) {
    SCOPED_TRACE(round);
    // The longest rows do not stay in registers, and so are read twice.
    const std::int64_t k = std::array{1024, 9000, 33008, 301}[round / 3];
    const std::int64_t m = 3;
    const auto granularity = static_cast<Granularity>(round % 3);
    const DType stream_type = round % 4 == 3 ? DType::f32 : types[round % 2];
    MirroredMatrix x = matrix(types[round % 2], m, k, normal);
    MirroredMatrix weight = matrix(DType::bf16, 1, k, normal);
    MirroredMatrix residual = matrix(stream_type, m, k, normal);
    MirroredMatrix sum = matrix(stream_type, m, k, [&](auto row, auto col) {
      return float(element(x.host(), row, col)) + float(element(residual.host(), row, col));
    });
    QuantizeOptions options{.granularity = granularity};
    if (round % 5 != 2) options.norm_weight = weight.device();

    MirroredMatrix q(context(), DType::e4m3, m, k), scale = scales_for(granularity, m, k);
    options.add = {residual.device(), residual.device()};
    run(q, scale, x, options);
    residual.download();
    std::vector<std::vector<double>> wanted;
    for (std::int64_t row = 0; row < m; ++row) {
      ASSERT_EQ(verify::row_of(residual.host(), row), verify::row_of(sum.host(), row));
      const auto on_host = options.norm_weight ? std::optional<ConstView>(weight.host()) : std::nullopt;
      wanted.push_back(normalised(sum.host(), row, on_host, options.epsilon));
    }
    expect_quantised(q.host(), scale.host(), wanted, false);
  }
}

TEST_P(Quantize, TheNormAloneIsRoundedOnce) {
  std::mt19937 random(23);
  const auto whole = [&](std::int64_t, std::int64_t) { return float(random() % 41) - 20; };
  const std::tuple<DType, int, int> cases[] = {
      {DType::bf16, 2, 4096}, {DType::f16, 5, 333}, {DType::f32, 400, 64}, {DType::bf16, 1, 40000}};
  for (const auto& [type, m, k] : cases) {
    MirroredMatrix x = matrix(type, m, k, whole), residual = matrix(type, m, k, whole);
    MirroredMatrix weight = matrix(type, 1, k, whole);
    MirroredMatrix y(context(), type, m, k, {}, 64), sum(context(), type, m, k, {}, 64);
    rms_norm(y.device(), x.device(), weight.device(), context(),
             {.epsilon = 3, .add = ResidualAdd{residual.device(), sum.device()}});
    y.download();
    sum.download();
    EXPECT_TRUE(y.surroundings_intact() && sum.surroundings_intact());
    const auto tolerance = verify::Tolerance::rounding(Problem{.ops = {.out = type}}, false);
    for (std::int64_t row = 0; row < m; ++row) {
      const std::vector<double> wanted = normalised(sum.host(), row, weight.host(), 3);
      for (std::int64_t col = 0; col < k; ++col) {
        ASSERT_EQ(element(sum.host(), row, col),
                  element(x.host(), row, col) + element(residual.host(), row, col));
        ASSERT_EQ(tolerance.judge(element(y.host(), row, col), {wanted[col], 0, 4 * std::abs(wanted[col])},
                                  row, col),
                  kRight);
      }
    }
  }
}

TEST_P(Quantize, ZerosStayZerosAndANanStaysVisible) {
  const MirroredMatrix x = matrix(DType::bf16, 3, 256, [](auto row, auto k) {
    return row == 0 ? 0 : row == 1 && k == 5 ? NAN : 2;
  });
  for (const DType type : {DType::e4m3, DType::i8}) {
    for (const Granularity granularity : {Granularity::token, Granularity::group}) {
      MirroredMatrix q(context(), type, 3, 256);
      MirroredMatrix scale = scales_for(granularity, 3, 256);
      run(q, scale, x, {.granularity = granularity});
      const auto restored = [&](int row, int k) {
        return element(q.host(), row, k) * element(scale.host(), row, 0);
      };
      EXPECT_EQ(restored(0, 7), 0);
      EXPECT_GT(element(scale.host(), 0, 0), 0);
      EXPECT_TRUE(std::isnan(restored(1, 5)));
      EXPECT_NEAR(restored(2, 5), 2, 1e-6);
    }
  }
}

TEST_P(Quantize, MoreThanTwoToTheThirtyOneElements) {
  if (is_on_a_model()) GTEST_SKIP() << "too large for a software model";
  constexpr std::int64_t m = 65536;
  constexpr std::int64_t k = 34816;
  MirroredMatrix last = matrix(DType::bf16, 1, k, [](auto, auto col) { return float(col % 15 - 7); });
  const Buffer x = context().allocate(m * k * sizeof(Bf16));
  const Buffer q = context().allocate(m * k);
  const ConstView input{x.get(), DType::bf16, m, k};
  const View output{q.get(), DType::e4m3, m, k};
  MirroredMatrix scale = scales_for(Granularity::token, m, k);
  context().upload(const_cast<void*>(input.address(m - 1, 0)), last.host().data, k * sizeof(Bf16));
  quantize(output, scale.device(), input, context());
  scale.download();
  std::vector<E4m3> row(k);
  context().download(row.data(), output.address(m - 1, 0), k);
  for (std::int64_t col = 0; col < k; ++col)
    ASSERT_EQ(to_float(row[col]) * element(scale.host(), m - 1, 0), col % 15 - 7);
}

TEST_P(Quantize, MistakesAreNamed) {
  const MirroredMatrix x(context(), DType::bf16, 4, 300);
  const MirroredMatrix q(context(), DType::e4m3, 4, 300);
  const MirroredMatrix scale = scales_for(Granularity::token, 4, 300);
  const auto error = [&](const View& to, const QuantizeOptions& options) {
    return error_of([&] { quantize(to, scale.device(), x.device(), context(), options); });
  };
  EXPECT_THAT(error(q.device(), {.granularity = Granularity::group}),
              HasSubstr("scale must be (4,3), but it is (4,1)"));
  EXPECT_THAT(error(x.device(), {}),
              HasSubstr("q must be e4m3 or e5m2 or e4m3fnuz or e5m2fnuz or i8, but it is bf16"));
  EXPECT_THAT(error({x.device().data, DType::i8, 4, 300}, {}), HasSubstr("q must not overlap x"));
  EXPECT_THAT(error(q.device(), {.static_scale = true}), HasSubstr("whole tensor"));
  EXPECT_THAT(error(q.device(), {.norm_weight = x.device()}), HasSubstr("norm_weight must be (1,300)"));
  EXPECT_THAT(error(q.device(), {.epsilon = -1}), HasSubstr("epsilon"));
  const MirroredMatrix stream(context(), DType::bf16, 5, 300);
  const View residual = stream.device().block(0, 0, 4, 300);
  EXPECT_THAT(error(q.device(), {.add = ResidualAdd{stream.device(), residual}}),
              HasSubstr("residual must be (4,300)"));
  EXPECT_THAT(error(q.device(), {.add = ResidualAdd{residual, stream.device().block(1, 0, 4, 300)}}),
              HasSubstr("sum must not overlap residual"));
  EXPECT_THAT(error_of([&] { rms_norm(q.device(), x.device(), residual.block(0, 0, 1, 300), context()); }),
              HasSubstr("rms_norm: y must be bf16 or f16 or f32, but it is e4m3"));
}

}  // namespace
}  // namespace matmux::test
