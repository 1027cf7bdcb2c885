// map and sink as __device__ lambdas.
#include <matmux/fused.cuh>

#include "tests/hook_cases.hpp"

namespace matmux::test {
namespace {

void with_map(Trial& trial, const Context& context, const Options& options, const View& visits) {
  int* seen = static_cast<int*>(visits.data);
  const std::int64_t cols = visits.cols;
  matmul(trial.c().device(), trial.a().device(), trial.b().device(), context, trial.complete(options),
         map([=] __device__(Index at, auto v) {
           atomicAdd(seen + at.row * cols + at.col, 1);
           return v * 2 + float(at.row - at.col);
         }));
}

void with_map_and_sink(Trial& trial, const Context& context, const Options& options, const View& visits) {
  const View c = trial.c().device();
  auto* out = static_cast<Bf16*>(c.data);
  int* seen = static_cast<int*>(visits.data);
  const std::int64_t pitch = c.row_stride, cols = c.cols;
  matmul<DType::bf16>({nullptr, c.type, c.rows, c.cols}, trial.a().device(), trial.b().device(), context,
                      trial.complete(options),
                      map([] __device__(Index at, float v) { return v * 2 + float(at.row - at.col); }),
                      sink([=] __device__(Index at, auto v) {
                        store(out + at.row * pitch + at.col, v);
                        for (int i = 0; i < v.size(); ++i) atomicAdd(seen + at.row * cols + at.col + i, 1);
                      }));
}

class DeviceLambdas : public DeviceTest {
 protected:
  void SetUp() override { open("cuda"); }

  void expect_right(const HookCase& hook_case, decltype(&with_map) call) {
    Trial trial(context(), hook_case.spec);
    SCOPED_TRACE(describe(trial.problem()));
    expect_shifted(trial);
    Visits visits(context(), trial.c().device());
    call(trial, context(), hook_case.options(context().device()), visits.view());
    EXPECT_EQ(trial.judge(), kRight);
    EXPECT_TRUE(visits.each_once());
  }
};

TEST_F(DeviceLambdas, SeeEachElementOnce) {
  for (HookCase hook_case : hook_cases()) {
    expect_right(hook_case, with_map);
    expect_right(hook_case, with_map_and_sink);
    // Again in the type that the sink was compiled for.
    hook_case.spec.a_type = hook_case.spec.b_type = DType::bf16;
    if (hook_case.spec.k < 9000) expect_right(hook_case, with_map_and_sink);
  }
}

TEST_F(DeviceLambdas, EveryKernelOfTheShortlist) {
  for (const auto& [input, call] :
       {std::pair(DType::e4m3, &with_map), std::pair(DType::bf16, &with_map_and_sink)}) {
    const detail::Shortlist list = detail::shortlist(input, DType::bf16, call != &with_map);
    for (const detail::Shortlist::Item& item : std::span(list.items, list.count)) {
      const std::string name = name_of(item.config);
      ConfigByCard config;
      (backend_of(item.config.family) == "sm100" ? config.blackwell : config.hopper) = name.c_str();
      expect_right({{.m = 270,
                     .n = 280,
                     .k = 3000,
                     .a_type = input,
                     .values = Values::small_integers,
                     .bias = DType::f16},
                    config},
                   call);
    }
  }
}

TEST(DeviceLambdasOnTheCpu, AreRefused) {
  const Context context({.device = "cpu"});
  Trial trial(context, {4, 4, 4});
  EXPECT_THAT(error_of([&] { with_map(trial, context, {}, trial.c().device()); }),
              HasSubstr("the context's device is the CPU"));
}

}  // namespace
}  // namespace matmux::test
