// Seeded random cases: type x layout x scale x epilogue x shape x grouping x config.
#pragma once

#include <algorithm>
#include <random>

#include "tests/fixtures.hpp"
#include "verify/group_trial.hpp"
#include "verify/moe_trial.hpp"

namespace matmux::test {

using verify::Placement;
using verify::Scaling;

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
    if (one_in(2)) vary_gating(spec);
    return spec;
  }

  /// Any gated activation, in either order of gates and ups, and perhaps with a limit.
  void vary_gating(Case& spec) {
    if (!is_gated(spec.activation)) return;
    spec.activation = among(std::array{Activation::swiglu, Activation::swiglu, Activation::geglu,
                                       Activation::geglu_tanh, Activation::swiglu_oai});
    spec.interleaved = one_in(3);
    if (one_in(2)) spec.limit = 1.5F;
  }

  verify::GroupCase any_group_case() {
    verify::GroupCase spec{one_in(3) ? any_decoded_case() : any_case(),
                           among(std::array{Grouping::batched, Grouping::counts, Grouping::offsets})};
    Case& product = spec.product;
    vary_gating(product);
    spec.groups = 2 + below(one_in(8) ? 40 : 5);
    if (spec.groups > 6) product.n = std::min<std::int64_t>(product.n, 64);
    if (spec.grouping == Grouping::offsets) product.m *= 3;
    if (spec.grouping != Grouping::offsets) product.m = ceil_div(product.m, ceil_div(spec.groups, 4));
    spec.is_64_bit = one_in(2);
    spec.interleaves_rows = spec.grouping != Grouping::offsets && one_in(3);
    for (std::int64_t group = 0; group < spec.groups && spec.grouping != Grouping::batched; ++group)
      spec.sizes.push_back(one_in(5)    ? product.m
                           : one_in(10) ? below(3 * product.m) - product.m
                                        : below(product.m + 1));
    if (spec.grouping == Grouping::offsets && !one_in(8)) std::ranges::sort(spec.sizes);
    return spec;
  }

  verify::MoeCase any_moe_case() {
    constexpr std::array wide{DType::bf16, DType::f16, DType::f32};
    verify::MoeCase spec{any_decoded_case(), 1 + extent(12), extent(one_in(4) ? 12 : 6)};
    Case& first = spec.gate_up;
    first.values = Values::normal;
    if (size_of(first.a_type) == 1) first.a_type = DType::bf16;
    if (first.b_type == DType::e4m3fnuz) first.b_type = DType::e4m3;
    if (one_in(2)) {
      first.packing = {};
      first.b_type = one_in(2) && first.a_type != DType::f32 ? DType::e4m3 : first.a_type;
    }
    if (size_of(first.b_type) == 1)
      first.scale_b = among(std::array{Scaling::tensor, Scaling::line, Scaling::block, Scaling::block});
    first.c_type = one_in(4) && first.a_type != DType::f32 ? DType::f32 : first.a_type;
    if (first.residual) first.residual = among(wide);
    first.m = one_in(3) ? extent(4) : extent(200);
    first.k = round_up(extent(500), among(std::array{2, 8, 64, 128}));
    first.n = 2 * round_up(extent(300), among(std::array{2, 16, 64, 128}));
    if (!one_in(4)) first.activation = Activation::swiglu;
    vary_gating(first);
    spec.absent = one_in(2) ? 0.3 : 0;
    spec.crowded = one_in(3) ? 0.8 : 0;
    spec.is_64_bit = one_in(2);
    spec.weight_type = among(wide);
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

}  // namespace matmux::test
