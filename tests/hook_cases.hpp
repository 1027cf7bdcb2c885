// What every form of map and sink is held against.
#pragma once

#include "tests/fixtures.hpp"

namespace matmux::test {

struct HookCase {
  Case spec;
  ConfigByCard config{};

  [[nodiscard]] Options options(const Device& device) const { return {.config = config.on(device)}; }
};

/// Swapped and not, each kind of store and of split, swiglu, and what only the reducer can give to lambdas.
inline std::vector<HookCase> hook_cases() {
  using verify::Scaling;
  constexpr Values exact = Values::small_integers;
  return {
      {{.m = 19, .n = 264, .k = 2100, .values = exact, .bias = DType::f32},
       {"sm90_skinny-32x64x512-swap-split3", "sm100_persistent-16x128x512-swap"}},
      {{.m = 70, .n = 131, .k = 600, .values = exact, .residual = DType::f32},
       {"sm90_skinny-64x64x256-swap-split2", "sm100_persistent-64x128x256-swap"}},
      {{.m = 300, .n = 264, .k = 300, .values = exact, .scale_a = Scaling::line, .bias = DType::bf16},
       {"sm90_persistent-256x128x128-stages4-cluster1x2", "sm100_persistent-128x256x128-cluster2x1"}},
      {{.m = 300, .n = 264, .k = 300, .values = exact, .scale_a = Scaling::line, .scale_b = Scaling::line},
       {"sm90_persistent-208x128x128-swap-stages4-cluster1x2",
        "sm100_persistent-160x128x128-swap-cluster1x2"}},
      {{.m = 300, .n = 264, .k = 300, .values = exact, .residual = DType::bf16},
       {"sm90_persistent-112x128x128-swap-stages7", "sm100_persistent-96x128x128-swap"}},
      {{.m = 300,
        .n = 264,
        .k = 300,
        .activation = Activation::gelu,
        .residual = DType::bf16,
        .out_scale = Scaling::number},
       {"sm90_persistent-256x128x128-stages4-cluster1x2", "sm100_persistent-128x256x128-cluster2x1"}},
      {{.m = 9, .n = 40, .k = 9000, .values = exact},
       {"sm90_skinny-16x64x512-swap-split2-planes3", "sm100_persistent-16x128x512-swap-planes3"}},
      {{.m = 40,
        .n = 512,
        .k = 400,
        .scale_a = Scaling::block,
        .scale_b = Scaling::block,
        .activation = Activation::swiglu}},
      {{.m = 33, .n = 75, .k = 201, .a_type = DType::i8, .a = {.packed = true}, .b = {}}},
      {{.m = 150, .n = 136, .k = 500, .a_type = DType::bf16}},
  };
}

/// The maps under test compute v * 2 + row - col.
inline void expect_shifted(Trial& trial) {
  trial.expect_mapped([](std::int64_t row, std::int64_t col, const verify::Expected& v) {
    return v.times(2).plus(double(row - col));
  });
}

/// How often a hook saw each element of c.
class Visits {
 public:
  Visits(const Context& context, const View& c)
      : counts_(context, DType::i32, c.rows, c.cols, {.packed = true}, 4096) {
    counts_.fill([](auto, auto) { return 0; });
  }

  [[nodiscard]] View view() const { return counts_.device(); }

  [[nodiscard]] bool each_once() {
    counts_.download();
    const View host = counts_.host();
    const int* first = static_cast<const int*>(host.data);
    return counts_.surroundings_intact() &&
           std::all_of(first, first + host.rows * host.cols, [](int count) { return count == 1; });
  }

 private:
  MirroredMatrix counts_;
};

}  // namespace matmux::test
