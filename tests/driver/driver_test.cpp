// What the back end asks of the driver. The mock's kernels do nothing, so no result is checked here.
#include <thread>

#include "tests/comm/nccl_stand_in.hpp"
#include "tests/comm/ranks.hpp"
#include "tests/driver/mock_driver.hpp"

namespace matmux::test {
namespace {

using mock::driver;
using testing::StartsWith;

Context open(mock::Gpu gpu) { return Context({.device = fmt::format("cuda:{}", int(gpu))}); }

/// Two launches, with scratch memory between them.
void multiply(const Context& context, Stream stream = nullptr) {
  alignas(256) static std::array<Bf16, std::size_t{64} * 1024> a, b, c;
  matmul(view(c.data(), 16, 64), view(a.data(), 16, 1024), view(b.data(), 64, 1024).transposed(), context,
         {.config = parse_config("sm90_skinny-16x64x512-swap-planes2"), .stream = stream});
}

void quantize_a_row(const Context& context) {
  std::array<Bf16, 128> x{};
  std::array<E4m3, 128> q{};
  float scale = 0;
  quantize(view(q.data(), 1, 128), view(&scale, 1, 1), view(x.data(), 1, 128), context);
}

/// By how much `action` raises a counter of the mock's.
int counted(const std::atomic<int>& counter, const std::function<void()>& action) {
  const int before = counter;
  action();
  return counter - before;
}

TEST(R535, LoadsLaunchesAndTimes) {
  const Context context = open(mock::kPlainGpu);
  EXPECT_THAT(context.compiler(), StartsWith("NVRTC 12."));
  EXPECT_EQ(counted(driver.launches, [&] { multiply(context); }), 2);
  EXPECT_DOUBLE_EQ(context.record([&](Stream stream) { multiply(context, stream); })(), 2e-3);
}

TEST(R535, GetsNoCarveoutAtLaunchButALaterDriverDoes) {
  EXPECT_EQ(counted(driver.launches, [] { quantize_a_row(open(mock::kPlainGpu)); }), 1);
  driver.version = 12050;
  EXPECT_EQ(counted(driver.launches_with_a_carveout, [] { quantize_a_row(open(mock::kSpareGpu)); }), 1);
  driver.version = 12020;
}

TEST(Launch, AsksOnceAboutTheContext) {
  const Context context = open(mock::kPlainGpu);
  multiply(context);
  const cuda::CurrentContext current(first_gpu().context());
  EXPECT_EQ(counted(driver.calls_about_contexts, [&] { multiply(context); }), 1);
}

TEST(Reset, KernelsAreLoadedAgainOnce) {
  const Context context = open(mock::kPlainGpu);
  const auto work = [&] {
    multiply(context);
    quantize_a_row(context);
  };
  work();
  for (const bool is_current : {false, true}) {
    std::optional<cuda::CurrentContext> current;
    if (is_current) current.emplace(first_gpu().context());
    mock::reset_devices();
    EXPECT_EQ(counted(driver.modules, work), 3);
    EXPECT_EQ(counted(driver.modules, work), 0);
  }
}

TEST(Reset, WhatItDestroyedIsNotUsedOrFreedAgain) {
  const Context context = open(mock::kPlainGpu);
  Buffer older = context.allocate(16);
  const Replay replay = context.record([&](Stream stream) { multiply(context, stream); });
  mock::reset_devices();
  Buffer newer = context.allocate(16);
  EXPECT_EQ(counted(driver.frees, [&] { older.reset(); }), 0);
  EXPECT_EQ(counted(driver.frees, [&] { newer.reset(); }), 1);
  EXPECT_THAT(error_of(replay), HasSubstr("the GPU was reset"));
}

TEST(WithoutPools, ScratchIsReusedInStreamOrderButNotWhileAGraphHoldsIt) {
  const Context context = open(mock::kGpuWithoutPools);
  const auto twice = [&](Stream stream) {
    multiply(context, stream);
    multiply(context, stream);
  };
  EXPECT_EQ(counted(driver.allocations, [&] { twice(nullptr); }), 1);
  EXPECT_EQ(counted(driver.waits_for_events, [&] { twice(nullptr); }), 2);

  Replay first, second;
  EXPECT_EQ(counted(driver.allocations, [&] { first = context.record(twice); }), 0);
  EXPECT_EQ(counted(driver.allocations, [&] { second = context.record(twice); }), 1);
  first = {};
  EXPECT_EQ(counted(driver.allocations, [&] { twice(nullptr); }), 0);
  mock::reset_devices();
  EXPECT_EQ(counted(driver.allocations, [&] { twice(nullptr); }), 1);
}

TEST(Communicator, FewerThanFourPassOverMultimem) {
  const Context context = open(mock::kPlainGpu);
  const auto why_not = [&](int size) {
    return Ranks(context, size, {.buffer_bytes = 4096})[0].passed_over().at(0);
  };
  EXPECT_EQ(why_not(3), "multimem: with 3 ranks, peer loads move no more bytes");
  EXPECT_EQ(why_not(4), "multimem: some ranks share a GPU");
}

TEST(Communicator, NcclIsPolledUntilACallIsEnqueuedAndForLaterErrors) {
  // Every call of the stand-in is "in progress" at first.
  Ranks ranks(open(mock::kPlainGpu), 2, {.path = Path::nccl, .buffer_bytes = 4096});
  ranks[0].check();

  nccl_async_error = NcclResult::system_error;
  const auto failure = [&] { return error_of([&] { ranks[0].check(); }); };
  for (int i = 0; i < 3000 && failure().starts_with("(nothing"); ++i)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  nccl_async_error = NcclResult::success;
  EXPECT_THAT(failure(), HasSubstr("lost a connection"));
}

TEST(Communicator, WaitsAsLongAsPyTorch) {
  EXPECT_EQ(CommunicatorOptions{}.timeout, std::chrono::minutes(10));
}

}  // namespace
}  // namespace matmux::test
