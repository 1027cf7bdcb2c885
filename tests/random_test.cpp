// The seeded random half of the shared correctness suite: type x layout x scale x epilogue x shape x config.
#include <fmt/format.h>

#include <random>

#include "support/text.hpp"
#include "tests/fixtures.hpp"

namespace matmux::test {
namespace {

using verify::Placement;
using verify::Scaling;

/// On the model of AMD's GPUs, each case means a compilation.
const unsigned kCasesABatch = parse_number<unsigned>(environment("MATMUX_TEST_CASES_A_BATCH")).value_or(250);

class Generator {
 public:
  explicit Generator(unsigned seed) : random_(seed) {}

  Case any_case() {
    const DType input = one_in(3) ? DType::e4m3 : among(kInputDTypes);
    Case spec{extent(300), extent(640), extent(1400), input,
              is_fp8(input) && one_in(3) ? among(std::array{DType::e4m3, DType::e5m2}) : input};
    spec.values = one_in(2) ? Values::normal : Values::small_integers;
    spec.seed = random_();
    if (one_in(2)) spec.n = round_up(spec.n, among(std::array{8, 16, 256}));
    spec.fast_accum = is_fp8(input) && one_in(4);
    spec.tf32 = input == DType::f32 && one_in(2);
    if (one_in(3)) spec.a = any_placement();
    if (one_in(3)) spec.b = any_placement();
    if (one_in(4)) spec.c = any_placement();
    if (one_in(2)) spec.extras = any_placement();

    if (input == DType::i8 && one_in(3)) {
      spec.c_type = DType::i32;
      spec.scale_a = spec.scale_b = Scaling::none;
    } else {
      add_steps(spec);
    }
    return spec;
  }

  /// A b that is packed, or narrower than a.
  Case any_decoded_case() {
    Case spec = any_case();
    spec.a_type = spec.b_type = one_in(3) ? DType::f16 : DType::bf16;
    spec.fast_accum = spec.tf32 = false;
    add_steps(spec);
    if (spec.scale_a == Scaling::block && !one_in(4)) spec.scale_a = Scaling::line;
    if (one_in(2)) spec.n = round_up(spec.n, 32);
    spec.k = round_up(spec.k, one_in(2) ? 2 : 64);
    const auto format = static_cast<Format>(one_in(3) ? 1 : below(5));
    if (format == Format::plain) {
      spec.b_type = among(std::array{DType::e4m3, DType::e4m3, DType::e5m2, DType::i8, DType::e4m3fnuz});
    } else if (format == Format::int4) {
      spec.group = one_in(2) ? 128 : 32 * (1 + below(8));
      spec.packing =
          packing_of(format, spec.group, among(std::array{DType::bf16, DType::f16, DType::f32}), one_in(2));
      if (spec.group % 128 == 0 && one_in(3)) spec.a_type = DType::e4m3;
    } else {
      spec.packing = packing_of(format);
      spec.group = spec.packing.scale_depth;
    }
    if (format == Format::lossless) {  // which stays plain at sizes that its units would pad
      spec.a_type = DType::bf16;
      spec.n = round_up(spec.n, 32);
      spec.k = round_up(spec.k + 512, 64);
    }
    if (format != Format::plain && format != Format::lossless && one_in(20)) spec.a_type = DType::f32;
    return spec;
  }

  /// Small shapes would otherwise meet only the small tiles.
  std::optional<Config> any_config(const Problem& problem, const Device& device) {
    std::vector<Candidate> candidates = plan(problem, device).candidates;
    std::erase_if(candidates, [](const Candidate& candidate) { return !candidate.refusal.empty(); });
    return one_in(3) ? std::nullopt : std::optional(among(candidates).config);
  }

 private:
  std::int64_t below(std::int64_t limit) { return static_cast<std::int64_t>(random_() % limit); }
  bool one_in(int odds) { return below(odds) == 0; }
  std::int64_t extent(int largest) { return 1 + below(1 + below(largest)); }

  template <class Range>
  typename Range::value_type among(const Range& range) {
    return range[below(std::ssize(range))];
  }

  Placement any_placement() {
    if (one_in(2)) return {.transposed = one_in(2), .padding = 16 * below(2)};
    return {one_in(2), one_in(2), one_in(4), below(3), below(3), one_in(4) ? 2 : 1};
  }

  void add_steps(Case& spec) {
    constexpr std::array wide{DType::bf16, DType::f16, DType::f32};
    constexpr std::array scalings{Scaling::none, Scaling::number, Scaling::tensor,
                                  Scaling::line, Scaling::line,   Scaling::block};
    spec.c_type = one_in(2) ? DType::bf16 : among(kFloatDTypes);
    spec.scale_a = among(scalings);
    spec.scale_b = among(scalings);
    if (one_in(2)) spec.bias = among(wide);
    if (one_in(2)) spec.activation = one_in(3) ? Activation::swiglu : static_cast<Activation>(1 + below(4));
    if (spec.activation == Activation::swiglu) spec.n = round_up(spec.n, 2);
    if (one_in(2)) spec.residual = is_fp8(spec.c_type) || one_in(3) ? among(wide) : spec.c_type;
    spec.residual_is_c = spec.residual == spec.c_type && one_in(2);
    if (one_in(4)) spec.out_scale = one_in(2) ? Scaling::number : Scaling::tensor;
  }

  std::mt19937 random_;
};

class Random : public DeviceTest, public testing::WithParamInterface<std::tuple<const char*, unsigned>> {
 protected:
  void SetUp() override { open(std::get<0>(GetParam())); }

  void run_batch(unsigned cases, Case (Generator::*any_case)()) {
    const unsigned first_seed = std::get<1>(GetParam()) * cases;
    std::vector<Trial> trials;
    std::vector<Problem> problems;
    for (unsigned seed = first_seed; seed < first_seed + cases; ++seed) {
      Generator generator(seed);
      const Trial& trial = trials.emplace_back(context(), adapted((generator.*any_case)()));
      Problem& problem = problems.emplace_back(trial.problem());
      problem.config = generator.any_config(problem, context().device());
    }
    context().prepare(problems);
    for (unsigned i = 0; i < cases; ++i) {
      SCOPED_TRACE(fmt::format("seed {}: {} by {}", first_seed + i, describe(problems[i]),
                               name_of(plan(problems[i], context().device()).config)));
      EXPECT_EQ(trials[i].run(
                    {.pdl = static_cast<Pdl>(i % 5), .constant_b = i % 2 == 0, .config = problems[i].config}),
                kRight);
    }
  }
};

class RandomDecoded : public Random {};

std::string name_of_batch(const testing::TestParamInfo<Random::ParamType>& test) {
  return fmt::format("{}_{}", std::get<0>(test.param), std::get<1>(test.param));
}

INSTANTIATE_TEST_SUITE_P(On, Random,
                         testing::Combine(testing::ValuesIn(kDevices),
                                          testing::Range(0U, 2000 / kCasesABatch)),
                         name_of_batch);
INSTANTIATE_TEST_SUITE_P(On, RandomDecoded,
                         testing::Combine(testing::Values("cpu", "cuda"), testing::Range(0U, 4U)),
                         name_of_batch);

TEST_P(Random, Cases) { run_batch(kCasesABatch, &Generator::any_case); }
TEST_P(RandomDecoded, Cases) { run_batch(kCasesABatch, &Generator::any_decoded_case); }

}  // namespace
}  // namespace matmux::test
