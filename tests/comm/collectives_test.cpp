// What every path must do.
#include <cmath>
#include <random>

#include "tests/comm/ranks.hpp"

namespace matmux::test {
namespace {

using namespace std::chrono_literals;
using std::int64_t;
using testing::Each;
using verify::element;
using verify::Expected;
using verify::Placement;
using verify::Tolerance;

class Collectives : public PathTest, public testing::WithParamInterface<Path> {
 protected:
  void SetUp() override { open_for(GetParam()); }

  /// A small buffer brings two shots, and pieces, to small sizes.
  Ranks ranks_of(int size, std::size_t buffer_bytes = 256 << 10, std::chrono::milliseconds timeout = 10s,
                 bool narrow_products = false) {
    return {context(), size, {GetParam(), timeout, buffer_bytes, narrow_products}};
  }

  int draw(int low, int high) { return std::uniform_int_distribution(low, high)(random_); }
  bool flip() { return draw(0, 1) == 1; }
  DType wide_type() { return std::array{DType::bf16, DType::f16, DType::f32}[draw(0, 2)]; }

  Placement placement() {
    if (draw(0, 2) > 0) return {};
    return {flip(), flip(), flip(), draw(0, 3), draw(0, 3), draw(1, 2)};
  }

  MirroredMatrix integers(DType type, int64_t rows, int64_t cols, const Placement& placed = {}) {
    MirroredMatrix made(context(), type, rows, cols, placed, 64);
    made.fill([&](int64_t, int64_t) { return float(int(random_() % 7) - 3); });
    return made;
  }

  MirroredMatrix powers_of_two(int64_t rows, int64_t cols) {
    return matrix(DType::f32, rows, cols, [&](int64_t, int64_t) { return float(1 << draw(0, 2)); });
  }

  template <class Make>
  static std::vector<MirroredMatrix> for_each(const Ranks& ranks, const Make& make) {
    std::vector<MirroredMatrix> made;
    made.reserve(ranks.size());
    for (int rank = 0; rank < ranks.size(); ++rank) made.push_back(make(rank));
    return made;
  }

  std::vector<MirroredMatrix> poisoned(const Ranks& ranks, DType type, int64_t rows, int64_t cols) {
    return for_each(ranks, [&](int) { return MirroredMatrix(context(), type, rows, cols, {}, 64); });
  }

  /// Holds the first rank's result against `expected`, and the others' against its bits.
  static void expect_results(std::vector<MirroredMatrix>& results, const Tolerance& tolerance,
                             const std::function<Expected(int64_t, int64_t)>& expected) {
    std::vector<View> views;
    for (MirroredMatrix& result : results) {
      result.download();
      ASSERT_TRUE(result.surroundings_intact());
      views.push_back(result.host());
    }
    const View first = views[0];
    for (int64_t row = 0; row < first.rows; ++row) {
      for (int64_t col = 0; col < first.cols; ++col) {
        ASSERT_EQ(tolerance.judge(element(first, row, col), expected(row, col), row, col), kRight);
        for (const View& other : views) {
          if (std::memcmp(other.address(row, col), first.address(row, col), size_of(first.type)) != 0)
            FAIL() << "the ranks differ at " << row << "," << col;
        }
      }
    }
  }

  static Expected sum_of(std::vector<MirroredMatrix>& terms, int64_t row, int64_t col) {
    Expected sum;
    for (MirroredMatrix& own : terms) {
      const double term = element(own.host(), row, col);
      sum.value += term;
      sum.magnitude += std::abs(term);
    }
    return sum;
  }

  static Tolerance rounding_to(DType type) {
    return Tolerance::rounding(Problem::packed(1, 1, 8, DType::f32, type), false);
  }

  static bool is_all_nan(MirroredMatrix& result) {
    result.download();
    const View c = result.host();
    for (int64_t i = 0; i < c.rows * c.cols; ++i) {
      if (!std::isnan(element(c, i / c.cols, i % c.cols))) return false;
    }
    return true;
  }

  void check_random_all_reduce(Ranks& ranks);
  void check_product(Ranks& ranks, int64_t m, int64_t n, int64_t k, DType input, DType output,
                     bool has_block_scales);

  std::mt19937 random_{9};
};

INSTANTIATE_TEST_SUITE_P(On, Collectives, testing::Values(Path::host, Path::peer, Path::multimem, Path::nccl),
                         [](const auto& test) { return std::string(name_of(test.param)); });

// In BF16, each 1 would be lost against the 256.
TEST_P(Collectives, LowPrecisionReductionIsRoundedOnce) {
  Ranks ranks = ranks_of(8);
  for (const int64_t count : {8, 20000}) {
    std::vector<MirroredMatrix> x = for_each(ranks, [&](int rank) {
      return matrix(DType::bf16, 1, count,
                    [&](int64_t, int64_t col) { return col % 8 == rank ? 256.0F : 1.0F; });
    });
    for (const auto& [type, sum] : {std::pair{DType::bf16, 264.0}, {DType::f32, 263.0}}) {
      std::vector<MirroredMatrix> c = poisoned(ranks, type, 1, count);
      ranks.run([&](int rank) {
        all_reduce(c[rank].device(), x[rank].device(), ranks[rank], {.stream = ranks.stream(rank)});
      });
      expect_results(c, Tolerance::exact(type), [value = sum](int64_t, int64_t) { return Expected{value}; });
    }
  }
}

TEST_P(Collectives, AMeanOfFp16DoesNotOverflowOnTheWay) {
  Ranks ranks = ranks_of(4);
  std::vector<MirroredMatrix> x =
      for_each(ranks, [&](int) { return matrix(DType::f16, 1, 20000, [](auto, auto) { return 60000.0F; }); });
  ranks.run([&](int rank) {
    all_reduce(x[rank].device(), x[rank].device(), ranks[rank],
               {.out_scale = 0.25, .stream = ranks.stream(rank)});
  });
  expect_results(x, Tolerance::exact(DType::f16), [](int64_t, int64_t) { return Expected{60000}; });
}

TEST_P(Collectives, AllRanksGetTheSameBitsWhereOrderMatters) {
  Ranks ranks = ranks_of(8);
  for (const int64_t rows : {1, 20}) {
    std::vector<MirroredMatrix> x = for_each(ranks, [&](int) {
      return matrix(DType::f32, rows, 1000,
                    [&](int64_t, int64_t) { return std::normal_distribution<float>()(random_); });
    });
    std::vector<MirroredMatrix> c = poisoned(ranks, DType::f32, rows, 1000);
    ranks.run([&](int rank) {
      all_reduce(c[rank].device(), x[rank].device(), ranks[rank], {.stream = ranks.stream(rank)});
    });
    expect_results(c, rounding_to(DType::f32), [&](int64_t row, int64_t col) { return sum_of(x, row, col); });
  }
}

void Collectives::check_random_all_reduce(Ranks& ranks) {
  const int64_t rows = std::array{0, 1, 1, 3, 17, 60}[draw(0, 5)];
  const int64_t cols = flip() ? draw(0, 6000 / int(rows + 1)) : 8 * draw(1, 1200 / int(rows + 1));
  const auto activation = flip() ? Activation::none : static_cast<Activation>(draw(1, 5));
  const int64_t halves = activation == Activation::swiglu ? 2 : 1;
  const DType in = wide_type();
  const bool is_in_place = halves == 1 && draw(0, 3) == 0;
  const DType out = is_in_place ? in : kFloatDTypes[draw(0, 4)];
  const bool has_bias = flip();
  const bool has_residual = flip();
  const double out_scale = flip() ? 1 : 0.25;
  SCOPED_TRACE(fmt::format("{} ranks, ({},{}), {} to {}, {}, in place {}, bias {}, residual {}", ranks.size(),
                           rows, cols, name_of(in), name_of(out), name_of(activation), is_in_place, has_bias,
                           has_residual));

  std::vector<MirroredMatrix> x =
      for_each(ranks, [&](int) { return integers(in, rows, halves * cols, placement()); });
  std::vector<MirroredMatrix> c = is_in_place ? x : for_each(ranks, [&](int) {
    return MirroredMatrix(context(), out, rows, cols, placement(), 64);
  });
  MirroredMatrix bias = integers(wide_type(), 1, halves * cols, placement());
  MirroredMatrix residual = integers(wide_type(), rows, cols, placement());
  const MirroredMatrix stored_scale =
      matrix(DType::f32, 1, 1, [&](int64_t, int64_t) { return float(out_scale); });
  AllReduceOptions options{.activation = activation,
                           .out_scale = flip() ? Scale(out_scale) : Scale(stored_scale.device()),
                           .pdl = static_cast<Pdl>(draw(0, 4))};
  if (has_bias) options.bias = bias.device();
  if (has_residual) options.residual = residual.device();
  ranks.run([&](int rank) {
    AllReduceOptions own = options;
    own.stream = ranks.stream(rank);
    all_reduce(c[rank].device(), x[rank].device(), ranks[rank], own);
  });

  const bool is_exact = activation == Activation::none || activation == Activation::relu;
  expect_results(c, is_exact ? Tolerance::exact(out) : rounding_to(out), [&](int64_t row, int64_t col) {
    const auto biased = [&](int64_t at) {
      return sum_of(x, row, at).plus(has_bias ? element(bias.host(), 0, at) : 0);
    };
    return biased(col)
        .activated(activation, biased(col + (halves - 1) * cols))
        .plus(has_residual ? element(residual.host(), row, col) : 0)
        .times(out_scale);
  });
}

TEST_P(Collectives, RandomAllReduces) {
  for (const auto& [size, buffer_bytes] :
       {std::pair{1, 4096}, {2, 64 << 10}, {3, 4096}, {4, 64 << 10}, {8, 32 << 10}}) {
    if (size == 1 && GetParam() == Path::multimem) continue;
    Ranks ranks = ranks_of(size, buffer_bytes);
    for (int trial = 0; trial < 30 && !HasFailure(); ++trial) check_random_all_reduce(ranks);
  }
}

/// Each rank's a has one value in each row, which keeps the reference quick and every sum exact.
void Collectives::check_product(Ranks& ranks, int64_t m, int64_t n, int64_t k, DType input, DType output,
                                bool has_block_scales) {
  SCOPED_TRACE(fmt::format("{} ranks, ({},{},{}) of {}", ranks.size(), m, n, k, name_of(input)));
  const auto depth = [&](int rank, int64_t row) { return (7 * row + rank) % k; };
  std::vector<MirroredMatrix> a = for_each(ranks, [&](int rank) {
    return matrix(input, m, k,
                  [&](int64_t row, int64_t at) { return at == depth(rank, row) ? float(row % 3 + 1) : 0; });
  });
  std::vector<MirroredMatrix> b =
      for_each(ranks, [&](int) { return integers(input, k, n, {.transposed = true}); });
  const int64_t block = has_block_scales ? kScaleBlock : kMaxExtent;
  const int64_t across = has_block_scales ? kScaleBlock : 1;
  std::vector<MirroredMatrix> scale_a =
      for_each(ranks, [&](int) { return powers_of_two(m, ceil_div(k, block)); });
  std::vector<MirroredMatrix> scale_b =
      for_each(ranks, [&](int) { return powers_of_two(ceil_div(k, block), ceil_div(n, across)); });
  MirroredMatrix bias = integers(DType::bf16, 1, n);
  MirroredMatrix residual = integers(output, m, n);
  std::vector<MirroredMatrix> c = for_each(ranks, [&](int) {
    MirroredMatrix own(context(), output, m, n, {}, 64);
    own.fill([&](int64_t row, int64_t col) { return float(element(residual.host(), row, col)); });
    return own;
  });

  ranks.run([&](int rank) {
    matmul_all_reduce(c[rank].device(), a[rank].device(), b[rank].device(), ranks[rank],
                      {.scale_a = scale_a[rank].device(),
                       .scale_b = scale_b[rank].device(),
                       .bias = bias.device(),
                       .residual = c[rank].device(),
                       .activation = Activation::relu,
                       .out_scale = 0.5,
                       .stream = ranks.stream(rank)});
  });
  expect_results(c, Tolerance::exact(output), [&](int64_t row, int64_t col) {
    double sum = element(bias.host(), 0, col);
    for (int rank = 0; rank < ranks.size(); ++rank) {
      const int64_t at = depth(rank, row);
      sum += element(a[rank].host(), row, at) * element(scale_a[rank].host(), row, at / block) *
             element(b[rank].host(), at, col) * element(scale_b[rank].host(), at / block, col / across);
    }
    return Expected{(std::max(sum, 0.0) + element(residual.host(), row, col)) / 2};
  });
}

TEST_P(Collectives, ProductsTakeTheirScalesBeforeTheSumAndTheRestOnceAfterIt) {
  for (const int size : {2, 8}) {
    Ranks ranks = ranks_of(size, 64 << 10);
    check_product(ranks, 0, 64, 64, DType::bf16, DType::bf16, false);
    check_product(ranks, 3, 130, 64, DType::bf16, DType::f32, false);
    check_product(ranks, 16, 256, 256, DType::e4m3, DType::bf16, true);
    check_product(ranks, 600, 64, 128, DType::e4m3, DType::bf16, false);  // three pieces
  }
}

TEST_P(Collectives, NarrowProductsAreExactWhereTheyFit) {
  Ranks ranks = ranks_of(4, 64 << 10, 10s, true);
  check_product(ranks, 3, 130, 64, DType::e4m3, DType::f16, false);
  check_product(ranks, 600, 64, 128, DType::e4m3, DType::f16, false);
}

TEST_P(Collectives, AMissingRankIsAnErrorInTime) {
  for (const int64_t count : {8, 20000}) {
    Ranks ranks = ranks_of(4, 256 << 10, 500ms);
    std::vector<MirroredMatrix> x = for_each(ranks, [&](int) { return integers(DType::bf16, 1, count); });
    std::vector<MirroredMatrix> c = for_each(ranks, [&](int) { return integers(DType::bf16, 1, count); });
    const auto call = [&](int rank) {
      all_reduce(c[rank].device(), x[rank].device(), ranks[rank], {.stream = ranks.stream(rank)});
    };
    const std::vector<std::string> errors =
        ranks.attempt([&](int rank) { return rank == 3 ? void() : call(rank); });
    for (int rank = 0; rank < 3; ++rank) {
      EXPECT_THAT(errors[rank], HasSubstr("did not come"));
      EXPECT_TRUE(is_all_nan(c[rank]));
      EXPECT_THAT(error_of([&] { call(rank); }), HasSubstr("all_reduce: the communicator has failed"));
    }
  }
}

TEST_P(Collectives, ARankWithAnotherCallIsAnErrorOnAll) {
  struct Odd {
    int64_t rows, cols;
    bool has_bias;
  };
  for (const Odd odd :
       {Odd{4, 65, false}, {0, 64, false}, {64, 4, false}, {4, 64, true}, {3000, 64, false}}) {
    Ranks ranks = ranks_of(4);
    const auto make = [&](int rank) {
      return rank == 1 ? integers(DType::f16, odd.rows, odd.cols) : integers(DType::f16, 4, 64);
    };
    std::vector<MirroredMatrix> x = for_each(ranks, make);
    std::vector<MirroredMatrix> c = for_each(ranks, make);
    const MirroredMatrix bias = integers(DType::f32, 1, 64);
    const std::vector<std::string> errors = ranks.attempt([&](int rank) {
      AllReduceOptions options{.stream = ranks.stream(rank)};
      if (rank == 1 && odd.has_bias) options.bias = bias.device();
      all_reduce(c[rank].device(), x[rank].device(), ranks[rank], options);
    });
    EXPECT_THAT(errors, Each(HasSubstr("differ in size, type or steps")));
    for (MirroredMatrix& result : c) EXPECT_TRUE(is_all_nan(result));
  }
}

TEST_P(Collectives, MistakesAreRefusedAndLeaveItUsable) {
  Ranks ranks = ranks_of(2, 4096);
  MirroredMatrix stored = integers(DType::f32, 16, 2048);
  const std::vector<unsigned char> before = stored.bytes();
  const View x = stored.device().block(0, 0, 4, 8);
  const View c = stored.device().block(4, 0, 4, 8);
  const View b = stored.device().block(8, 0, 8, 8);
  const auto as = [](View view, DType type) { return view.type = type, view; };
  const auto sum = [&](const View& to, const View& from, const AllReduceOptions& options = {}) {
    return error_of([&] { all_reduce(to, from, ranks[0], options); });
  };
  const auto product = [&](const View& to, const View& by, const Options& options = {}) {
    return error_of([&] { matmul_all_reduce(to, x, by, ranks[0], options); });
  };
  const std::pair<std::string, std::string> refusals[] = {
      {sum(c, b), "all_reduce: c must be (8,8), but it is (4,8)"},
      {sum(c, as(x, DType::i32)), "all_reduce: x must be bf16 or f16 or f32, but it is i32"},
      {sum(as(c, DType::i32), x), "all_reduce: c must be bf16"},
      {sum(stored.device().block(1, 0, 4, 8), x), "all_reduce: c must not overlap x"},
      {sum(c, x, {.bias = b}), "all_reduce: bias must be (1,8), but it is (8,8)"},
      {sum(c, x.block(0, 0, 4, 7), {.activation = Activation::swiglu}), "swiglu needs an even number"},
      {product(c, b.block(0, 0, 7, 8)), "matmul_all_reduce: a's columns must match b's rows"},
      {product(c, b, {.epilogue = "v"}), "takes no hooks"},
      {product(c.block(0, 0, 4, 4), b, {.activation = Activation::swiglu}), "takes no swiglu"},
      {product(c.block(0, 0, 4, 2048), b.block(0, 0, 8, 2048)), "must fit in the 4096 buffer_bytes"}};
  for (const auto& [message, part] : refusals) EXPECT_THAT(message, HasSubstr(part));
  if (GetParam() != Path::host) {
    EXPECT_THAT(sum(c, stored.host().block(0, 0, 4, 8)),
                HasSubstr("x must be in memory that the context's GPU"));
  }
  stored.download();
  EXPECT_TRUE(stored.bytes() == before);
  check_random_all_reduce(ranks);
}

}  // namespace
}  // namespace matmux::test
