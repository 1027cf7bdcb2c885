// map and sink as plain lambdas on the CPU, and as source text on a GPU.
#include "tests/hook_cases.hpp"

namespace matmux::test {
namespace {

class PlainLambdas : public DeviceTest {
 protected:
  void SetUp() override { open("cpu"); }
};

class SourceText : public DeviceTest {
 protected:
  void SetUp() override { open("cuda"); }
};

TEST_F(PlainLambdas, MapThenSinkSeeEachElementOnce) {
  for (const HookCase& hook_case : hook_cases()) {
    Trial trial(context(), hook_case.spec);
    expect_shifted(trial);
    const View c = trial.c().device();
    const auto shift = map([](Index at, auto v) { return v * 2 + float(at.row - at.col); });
    matmul(c, trial.a().device(), trial.b().device(), context(), trial.complete(), shift);
    EXPECT_EQ(trial.judge(), kRight);

    Visits visits(context(), c);
    matmul({nullptr, c.type, c.rows, c.cols}, trial.a().device(), trial.b().device(), context(),
           trial.complete(), shift, sink([&](Index at, auto v) {
             store(static_cast<Bf16*>(c.address(at.row, at.col)), v);
             for (int i = 0; i < v.size(); ++i)
               ++*static_cast<int*>(visits.view().address(at.row, at.col + i));
           }));
    EXPECT_EQ(trial.judge(), kRight);
    EXPECT_TRUE(visits.each_once());
  }
}

TEST_F(PlainLambdas, AnExceptionReachesTheCaller) {
  Trial trial(context(), {300, 300, 300});
  const auto thrower = map([](Index, float) -> float { throw std::out_of_range("mine"); });
  EXPECT_THROW(matmul(trial.c().device(), trial.a().device(), trial.b().device(), context(), {}, thrower),
               std::out_of_range);
}

TEST_F(PlainLambdas, TextIsRefusedOnTheCpu) {
  EXPECT_THAT(error_of([&] { Trial(context(), {4, 4, 4}).enqueue({.epilogue = "v"}); }),
              HasSubstr("need a GPU"));
}

TEST_F(SourceText, MapThenSinkSeeEachElementOnce) {
  const MirroredMatrix two = matrix(DType::f16, 1, 512, [](auto, auto) { return 2; });
  for (const HookCase& hook_case : hook_cases()) {
    Trial trial(context(), hook_case.spec);
    SCOPED_TRACE(describe(trial.problem()));
    expect_shifted(trial);
    Options options = hook_case.options(context().device());
    Visits by_map(context(), trial.c().device());
    options.epilogue = "seen(row, col) = seen(row, col) + 1, v * gain[col] + (row - col)  // a remark";
    options.buffers = {{"gain", two.device()}, {"seen", by_map.view()}};
    EXPECT_EQ(trial.run(options), kRight);
    EXPECT_TRUE(by_map.each_once());

    Visits by_sink(context(), trial.c().device());
    options.epilogue = "v * 2 + (row - col)";
    options.sink = "out(row, col) = v; seen(row, col) = seen(row, col) + 1";
    options.buffers = {{"out", trial.c().device()}, {"seen", by_sink.view()}};
    EXPECT_EQ(trial.run(options), kRight);
    EXPECT_TRUE(by_sink.each_once());
  }
}

TEST_F(SourceText, PlainLambdasAreRefusedOnAGpu) {
  Trial trial(context(), {4, 4, 4});
  EXPECT_THAT(error_of([&] {
                matmul(trial.c().device(), trial.a().device(), trial.b().device(), context(), {},
                       map([](Index, float v) { return v; }));
              }),
              HasSubstr("__device__ lambdas"));
}

/// The compiler needs no GPU.
TEST(TextHooks, AMistakeReturnsTheCompilersMessage) {
  const TemporaryDirectory cache;
  Problem problem = Problem::packed(16, 256, 256, DType::e4m3, DType::bf16);
  problem.hooks = {.has_map = true,
                   .has_sink = true,
                   .map = "v * gain[col] + fmaxf(v, 0)",
                   .sink = "gain(row, col) = v",
                   .buffers = {{"gain", DType::bf16}}};
  EXPECT_EQ(precompile(target("h100"), {&problem, 1}, cache.path()), 1);
  problem.hooks.map = "v * gian[col]";
  EXPECT_THAT(error_of([&] { precompile(target("h100"), {&problem, 1}, cache.path()); }),
              AllOf(HasSubstr("epilogue(1)"), HasSubstr("\"gian\" is undefined")));
}

}  // namespace
}  // namespace matmux::test
