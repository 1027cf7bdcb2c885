// What is particular to the Metal back end, on the stand-in for Metal.
#include <dlfcn.h>

#include "backend/metal/objc.hpp"
#include "matmux/metal.hpp"
#include "support/shared_library.hpp"
#include "tests/hook_cases.hpp"
#include "tests/metal/stand_in/controls.hpp"

namespace matmux::metal {
namespace {

using namespace test;
using verify::element;
using verify::Scaling;

constexpr Values kExact = Values::small_integers;

stand_in::Controls& controls() {
  return SharedLibrary("the stand-in", {"/System/Library/Frameworks/Metal.framework/Metal"})
      .find<stand_in::Controls&()>("metal_stand_in")();
}

Config config_of(const std::string& tile) { return parse_config("metal_matmul2d-" + tile); }

TEST(MetalPlanner, SplitsOnlyWhereOnePassLeavesTheGpuIdle) {
  const auto splits = [](std::int64_t m, std::int64_t n, std::int64_t k) {
    return plan(Problem::packed(m, n, k, DType::f16, DType::f16), target("m5")).config.splits();
  };
  EXPECT_GT(splits(64, 64, 16384), 1);
  EXPECT_GT(splits(1, 256, 16384), 1);
  EXPECT_EQ(splits(4096, 4096, 4096), 1);
  EXPECT_EQ(splits(1, 4096, 4096), 1);
  EXPECT_EQ(splits(64, 64, 128), 1);
}

TEST(MetalPlanner, RefusedTypesAreNamed) {
  const auto refusal = [](DType input, DType output) {
    return error_of([&] { plan(Problem::packed(8, 8, 8, input, output), target("m5")); });
  };
  EXPECT_THAT(refusal(DType::e4m3, DType::bf16),
              AllOf(HasSubstr("e4m3 x e4m3"), HasSubstr("multiplies only")));
  EXPECT_THAT(refusal(DType::i8, DType::f32), HasSubstr("multiplies only f16, bf16 and f32"));
  EXPECT_THAT(refusal(DType::f16, DType::e4m3), HasSubstr("writes only f16, bf16 and f32"));
}

class Metal : public DeviceTest {
 protected:
  void SetUp() override { open("metal"); }
  void TearDown() override { controls().machine = {}; }
};

TEST_F(Metal, RowsThatAreFarApartAreGathered) {
  for (const std::int64_t padding : {65535 - 64, 65536 - 64}) {
    const verify::Placement far{.packed = true, .padding = padding};
    const verify::Placement far_columns{.transposed = true, .packed = true, .padding = padding};
    for (const Case& spec :
         {Case{.m = 3, .n = 5, .k = 64, .a_type = DType::f16, .values = kExact, .a = far},
          Case{.m = 3, .n = 5, .k = 64, .a_type = DType::f16, .values = kExact, .b = far_columns},
          Case{.m = 3, .n = 64, .k = 5, .a_type = DType::f16, .values = kExact, .b = far}})
      EXPECT_EQ(Trial(context(), spec).run(), kRight);
  }
}

class MetalDevice : public testing::Test {
 protected:
  void TearDown() override {
    controls().machine = {};
    EXPECT_EQ(controls().live_objects(), 0);
  }
};

/// These also run under the thread sanitizer.
using MetalKernels = Metal;

TEST_F(MetalKernels, EveryHintFromOneToPastTheStripCount) {
  constexpr int strips = 13;
  for (const bool b_is_n_by_k : {true, false}) {
    Trial trial(context(), {.m = 21,
                            .n = 37,
                            .k = strips * 64 - 9,
                            .a_type = b_is_n_by_k ? DType::f16 : DType::bf16,
                            .values = kExact,
                            .scale_a = Scaling::line,
                            .bias = DType::f32,
                            .residual = DType::f32,
                            .b = {.transposed = b_is_n_by_k}});
    for (int hint = 1; hint <= strips + 2; ++hint) {
      SCOPED_TRACE(hint);
      EXPECT_LE(plan(trial.problem({.split_k = hint}), context().device()).config.splits(), hint);
      EXPECT_EQ(trial.run({.split_k = hint}), kRight);

      // The planner may stop short of the hint, so the most that it allows is also forced.
      Config most = config_of(b_is_n_by_k ? "64x64x128" : "16x64x128");
      most.planes = ceil_div(strips, ceil_div(strips, hint));
      EXPECT_EQ(trial.run({.split_k = hint, .config = most}), kRight);
    }
  }
}

TEST_F(MetalKernels, AHintThatWouldLeaveASplitEmptyIsCut) {
  // 65 strips in shares of 6 make 11 splits, and not 12.
  Trial trial(context(), {.m = 16, .n = 64, .k = std::int64_t{65} * 64, .a_type = DType::f16});
  EXPECT_EQ(plan(trial.problem({.split_k = 12}), context().device()).config.splits(), 11);
  EXPECT_EQ(trial.run({.split_k = 12}), kRight);
}

/// The paths on which threadgroup memory is used more than once.
TEST_F(MetalKernels, StagedGatedAndBlockScaled) {
  for (const bool is_reversed : {false, true}) {
    Trial trial(context(), {.m = 70,
                            .n = 150,
                            .k = 300,
                            .a_type = DType::f16,
                            .scale_a = Scaling::block,
                            .scale_b = Scaling::block,
                            .activation = Activation::swiglu,
                            .a = {.reversed = is_reversed}});
    for (const char* tile : {"64x64x128", "64x64x128-planes5"})
      EXPECT_EQ(trial.run({.config = config_of(tile)}), kRight) << tile;
  }
}

TEST_F(MetalKernels, MapThenSinkSeeEachElementOnceAtItsOwnPlace) {
  Trial trial(context(),
              {.m = 70, .n = 131, .k = 200, .a_type = DType::f16, .values = kExact, .bias = DType::f32});
  expect_shifted(trial);
  const MirroredMatrix two = matrix(DType::i8, 1, 131, [](auto, auto) { return 2; });
  for (const char* tile : {"64x64x128", "64x64x128-planes2"}) {
    for (const bool has_sink : {false, true}) {
      Visits visits(context(), trial.c().device());
      Options options{
          .epilogue = "seen(row, col) = seen(row, col) + 1, v * gain[col] + (row - col)  // a remark",
          .buffers = {{"gain", two.device()}, {"seen", visits.view()}},
          .config = config_of(tile)};
      View c = trial.c().device();
      if (has_sink) {
        options.sink = "out(row, col) = fmax(v, v)";
        options.buffers.push_back({"out", c});
        c.data = nullptr;
      }
      matmul(c, trial.a().device(), trial.b().device(), context(), trial.complete(options));
      EXPECT_EQ(trial.judge(), kRight) << tile;
      EXPECT_TRUE(visits.each_once()) << tile;
    }
  }
}

TEST_F(MetalKernels, TheSanitizerSeesIntoTheShader) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const bool finds_races = ::dlsym(RTLD_DEFAULT, "__tsan_init") != nullptr;
  const MirroredMatrix x = matrix(DType::f16, 4, 4, [](auto, auto) { return 1; });
  MirroredMatrix out(context(), DType::f32, 1, 4);
  const auto misbehave = [&] {
    matmul({nullptr, DType::f32, 4, 4}, x.device(), x.device(), context(),
           {.sink = finds_races ? "out[col] = v" : "out[col + 1] = v", .buffers = {{"out", out.device()}}});
    context().synchronize();
  };
  EXPECT_DEATH(misbehave(), finds_races ? "data race" : "heap-buffer-overflow");
}

TEST_F(Metal, BadHooksAreExplained) {
  Trial trial(context(), {4, 4, 4, DType::f16});
  const MirroredMatrix bytes(context(), DType::e4m3, 1, 4);
  EXPECT_THAT(error_of([&] { trial.enqueue({.epilogue = "v * gian"}); }),
              AllOf(HasSubstr("could not compile"), HasSubstr("epilogue:1"), HasSubstr("gian")));
  EXPECT_THAT(error_of([&] { trial.enqueue({.epilogue = "v // \xff"}); }), HasSubstr("UTF-8"));
  EXPECT_THAT(
      error_of([&] { trial.enqueue({.epilogue = "v * x[col]", .buffers = {{"x", bytes.device()}}}); }),
      HasSubstr("the buffer x is e4m3"));
}

TEST_F(Metal, QuantizeIsRefused) {
  const MirroredMatrix x(context(), DType::f16, 1, 8);
  const MirroredMatrix q(context(), DType::e4m3, 1, 8);
  const MirroredMatrix scale(context(), DType::f32, 1, 1);
  EXPECT_THAT(error_of([&] { quantize(q.device(), scale.device(), x.device(), context()); }),
              HasSubstr("Apple M5 takes no e4m3"));
  const MirroredMatrix y(context(), DType::f16, 1, 8);
  EXPECT_THAT(error_of([&] { rms_norm(y.device(), x.device(), x.device(), context()); }),
              HasSubstr("rms_norm: Apple M5 has no such kernel"));
}

TEST_F(Metal, MemoryThatIsNotInOneBufferIsRefused) {
  MirroredMatrix x = matrix(DType::f32, 4, 4, [](auto, auto) { return 1; });
  MirroredMatrix c(context(), DType::f32, 4, 4);
  const auto refusal = [&](const ConstView& a) {
    return error_of([&] { matmul(c.device(), a, x.device(), context()); });
  };
  EXPECT_THAT(refusal(x.host()), HasSubstr("a must lie within one buffer"));
  EXPECT_THAT(refusal(x.device().block(0, 1, 4, 4)), HasSubstr("a must lie within one buffer"));
  EXPECT_THAT(refusal({x.device().data, DType::f32, 4, 4, -4}), HasSubstr("a must lie within one buffer"));
  EXPECT_THAT(error_of([&] { std::ignore = context().allocate(std::size_t{1} << 40); }),
              HasSubstr("at most"));
  EXPECT_THAT(error_of([] { std::ignore = adopt(nullptr); }), HasSubstr("nil"));
}

/// A program that has Metal objects of its own.
class MetalEngine : public Metal {
 protected:
  [[nodiscard]] Object new_buffer(UInt bytes, UInt options) const {
    return Object(send<Id>(gpu_.get(), "newBufferWithLength:options:", bytes, options));
  }

  [[nodiscard]] Object new_command_buffer() const {
    const AutoreleasePool pool;
    return Object::retain(send<Id>(queue_.get(), "commandBuffer"));
  }

 private:
  Object gpu_ = first_gpu();
  Object queue_{send<Id>(gpu_.get(), "newCommandQueue")};
};

TEST_F(MetalEngine, ItsBuffersServeAtAnyOffsetAndOutliveTheirHandles) {
  constexpr std::int64_t far = (std::int64_t{1} << 32) + 6;
  MirroredMatrix c(context(), DType::f32, 5, 5);
  {
    const Buffer shared = adopt(new_buffer(far + 100, kResourceStorageModeShared).get());
    const Object hidden = new_buffer(1000, kResourceStorageModePrivate);
    const Buffer in_private = adopt(hidden.get());
    EXPECT_EQ(adopt(hidden.get()), in_private);
    const View x{static_cast<char*>(shared.get()) + far, DType::f16, 5, 5};
    const View square{static_cast<char*>(in_private.get()) + 950, DType::f16, 5, 5};
    std::fill_n(static_cast<F16*>(x.data), 25, from_float<F16>(2));
    matmul(square, x, x.transposed(), context());
    matmul(c.device(), square, x.transposed(), context());
    float unread = 0;
    EXPECT_THAT(error_of([&] { context().download(&unread, square.data, 2); }), HasSubstr("only shared"));
  }
  c.download();
  EXPECT_EQ(element(c.host(), 4, 4), 5 * (5 * 2 * 2) * 2);

  constexpr UInt untracked = kHazardTrackingModeUntracked << 8;
  EXPECT_THAT(error_of([&] { std::ignore = adopt(new_buffer(8, untracked).get()); }), HasSubstr("untracked"));
}

TEST_F(MetalEngine, ScratchLivesAsLongAsItsCommandBuffer) {
  Trial trial(context(), {16, 64, 4096, DType::f16});
  ASSERT_EQ(trial.run(), kRight);
  const std::size_t idle = controls().live_objects();
  for (const bool commits : {true, false}) {
    Object commands = new_command_buffer();
    trial.enqueue({.stream = commands.get()});
    EXPECT_EQ(controls().live_objects(), idle + 2) << "the command buffer and the planes";
    EXPECT_NE(trial.judge(), kRight) << "only its owner commits it";
    if (commits) {
      send(commands.get(), "commit");
      send(commands.get(), "waitUntilCompleted");
      EXPECT_EQ(trial.judge(), kRight);
      EXPECT_THAT(error_of([&] { trial.enqueue({.stream = commands.get()}); }), HasSubstr("was committed"));
    }
    commands = {};
    EXPECT_EQ(controls().live_objects(), idle);
  }

  const Replay replay = context().record([&](Stream stream) { trial.enqueue({.stream = stream}); });
  EXPECT_EQ(replay(), 2) << "the stand-in's clock counts dispatches";
  EXPECT_EQ(trial.judge(), kRight);
}

TEST_F(Metal, TheCallersAllocatorLendsTheScratch) {
  struct Lender final : Allocator {
    std::function<Buffer(std::size_t)> source;
    Buffer borrow(std::size_t bytes, Stream /*stream*/) override { return source(bytes); }
  } lender;
  Trial trial(context(), {16, 64, 4096, DType::f16});
  lender.source = [&](std::size_t bytes) { return context().allocate(bytes); };
  EXPECT_EQ(trial.run({.allocator = &lender}), kRight);
  lender.source = [&](std::size_t bytes) { return context().allocate(bytes / 2); };
  EXPECT_THAT(error_of([&] { trial.enqueue({.allocator = &lender}); }), HasSubstr("the allocator's memory"));
}

TEST_F(Metal, CallsThatAreNeverAwaitedDoNotPileUp) {
  Trial trial(context(), {4, 4, 4, DType::f16});
  const std::size_t idle = controls().live_objects();
  for (int call = 0; call < 100; ++call) trial.enqueue();
  EXPECT_LT(controls().live_objects(), idle + 70);
}

TEST_F(Metal, ItsErrorsArePassedOnAndThenItGoesOn) {
  Trial trial(context(), {16, 64, 4096, DType::f16});
  for (const auto& [selector, message] :
       {std::pair("newBufferWithLength:options:", "no room"), std::pair("commandBuffer", "command buffer"),
        std::pair("computeCommandEncoder", "command encoder")}) {
    controls().machine = {.nil_selector = selector};
    EXPECT_THAT(error_of([&] { trial.enqueue(); }), HasSubstr(message));
  }
  controls().machine = {.gpu_fault = "Caused GPU Timeout Error"};
  trial.enqueue();
  EXPECT_THAT(error_of([&] { context().synchronize(); }), HasSubstr("Caused GPU Timeout Error"));
  controls().machine = {};
  EXPECT_EQ(trial.run(), kRight);
}

TEST_F(MetalDevice, AnUnfitGpuIsNamedAndPassedOver) {
  const std::pair<stand_in::Machine, const char*> cases[] = {
      {{.gpu = "Apple M4 Max", .gpu_family = 1009}, "M5 or later, but it is Apple M4 Max"},
      {{.gpu = ""}, "no GPU"},
      {{.most_threads = 64}, "needs 128 threads"},
      {{.truncates_fp32 = true}, "Apple M5 failed a small f32 product"},
      {{.nil_selector = "newCommandQueue"}, "command queue"},
      {{.nil_selector = "newLibraryWithSource:options:error:"}, "undeclared identifier 'mpp'"},
      {{.nil_selector = "newComputePipelineStateWithFunction:error:"}, "service crashed"},
      {{.gpu_fault = "Caused GPU Address Fault Error"}, "Address Fault"}};
  for (const auto& [machine, why] : cases) {
    controls().machine = machine;
    EXPECT_THAT(error_of([] { const Context refused({.device = "metal"}); }), HasSubstr(why));
    const Context context({.device = "auto"});
    if (context.device().platform == Platform::cuda) continue;
    EXPECT_EQ(context.device().platform, Platform::cpu);
    EXPECT_THAT(context.passed_over(), testing::Contains(HasSubstr(why)));
  }
}

TEST_F(MetalDevice, AnM5OrLaterIsTheDefault) {
  controls().machine = {.gpu = "Apple M6 Max", .gpu_family = 1011};
  const Context context({.device = "auto"});
  if (context.device().platform == Platform::cuda) GTEST_SKIP() << "an NVIDIA GPU comes first";
  EXPECT_EQ(context.device().name, "Apple M6 Max");
  EXPECT_EQ(context.device().units, 40);
}

TEST_F(MetalDevice, TheStandInRejectsMisuseAndCountsReferences) {
  const Object gpu = first_gpu();
  EXPECT_THROW(send(gpu.get(), "newComandQueue"), std::logic_error);
  Id queue = send<Id>(gpu.get(), "newCommandQueue");
  EXPECT_EQ(controls().live_objects(), 2);
  send(queue, "release");
  EXPECT_EQ(controls().live_objects(), 1);
  EXPECT_THROW(send(queue, "release"), std::logic_error);
}

}  // namespace
}  // namespace matmux::metal
