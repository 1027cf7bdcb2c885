// What only a GPU can get wrong: overlap between kernels, graphs, streams, and whose memory is whose.
#include <array>
#include <cstring>
#include <thread>

#include "backend/cuda/driver.hpp"
#include "backend/cuda/nvrtc.hpp"
#include "tests/fixtures.hpp"

namespace matmux::test {
namespace {

using cuda::check;
using cuda::driver;

/// The worst predecessor that PDL allows: it lets the next kernel start, dawdles, and only then writes.
constexpr const char* kLateWriter = R"(
struct Copy { char* to; const char* from; unsigned long long bytes; };
struct Copies { Copy list[7]; };
extern "C" __global__ void late_writer(Copies copies) {
  asm volatile("griddepcontrol.launch_dependents;");
  for (const long long start = clock64(); clock64() - start < 2000000;) {}
  for (const Copy& copy : copies.list) {
    for (unsigned long long i = blockIdx.x * blockDim.x + threadIdx.x; i < copy.bytes; i += gridDim.x * blockDim.x) {
      copy.to[i] = copy.from[i];
    }
  }
})";

constexpr ConfigByCard kConfigs[] = {
    {"sm90_skinny-16x64x512-swap", "sm100_persistent-16x128x512-swap"},
    {"sm90_skinny-16x64x256-swap-split2-blocks2", "sm100_persistent-64x128x256-swap"},
    {"sm90_skinny-128x160x128-cluster2x1-split2", "sm100_persistent-64x128x128-swap-cluster1x2"},
    {"sm90_persistent-64x64x256-stages6", "sm100_persistent-128x64x256"},
    {"sm90_persistent-256x128x128-stages4-cluster1x2", "sm100_persistent-128x128x128-cluster2x1"},
    {"sm80_general-64x64x64", "sm80_general-64x64x64"},
    {"sm90_skinny-16x64x512-swap-planes2", "sm100_persistent-16x128x512-swap-planes2"},
};

const Case kCase{.m = 40, .n = 520, .k = 4096, .values = Values::small_integers};

/// Every kind of input, each loaded in its own way.
const Case kFullCase{.m = 40,
                     .n = 520,
                     .k = 4096,
                     .values = Values::small_integers,
                     .scale_a = verify::Scaling::block,
                     .scale_b = verify::Scaling::line,
                     .bias = DType::f32,
                     .residual = DType::bf16,
                     .out_scale = verify::Scaling::tensor};

/// Its calls repack both operands, and fill planes.
const Case kScratchCase{.m = 16,
                        .n = 256,
                        .k = 16385,
                        .values = Values::small_integers,
                        .a = {.packed = true},
                        .b = {.transposed = true, .packed = true}};
constexpr ConfigByCard kScratchConfig{"sm90_skinny-16x64x512-swap-planes3-repack",
                                      "sm100_persistent-16x128x512-swap-planes3-repack"};

class Streams : public DeviceTest {
 protected:
  void SetUp() override {
    open("cuda:0");
    if (IsSkipped()) return;
    if (!for_this_card(kScratchConfig)) GTEST_SKIP() << "needs a Hopper or Blackwell GPU";
    const std::string flag = fmt::format("-arch=sm_{}", context().device().architecture);
    CUcontext primary = nullptr;
    check(driver().cuDevicePrimaryCtxRetain(&primary, 0), "open the GPU");
    current_.emplace(primary);
    CUmodule module = nullptr;
    check(driver().cuModuleLoadData(
              &module, cuda::nvrtc().compile({"late_writer", kLateWriter, {flag}}).binary.data()),
          "load");
    check(driver().cuModuleGetFunction(&late_writer_, module, "late_writer"), "find");
    check(
        driver().cuFuncSetAttribute(late_writer_, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kHogBytes),
        "grant");
  }

  [[nodiscard]] std::optional<Config> for_this_card(const ConfigByCard& config) const {
    return config.on(context().device());
  }

  struct Copy {
    void* to;
    const void* from;
    std::size_t bytes;
  };
  using Copies = std::array<Copy, 7>;

  /// Poisons the matrices on the device, and returns the copies that put their bytes back.
  Copies hide(const std::vector<MirroredMatrix*>& matrices) {
    Copies copies{};
    for (std::size_t i = 0; i < matrices.size(); ++i) {
      const std::vector<unsigned char>& bytes = matrices[i]->bytes();
      const Buffer& saved = saved_.emplace_back(context().allocate(bytes.size()));
      context().upload(saved.get(), bytes.data(), bytes.size());
      context().upload(matrices[i]->device_allocation(), std::vector(bytes.size(), verify::kPoison).data(),
                       bytes.size());
      copies[i] = {matrices[i]->device_allocation(), saved.get(), bytes.size()};
    }
    return copies;
  }

  void write_late(Copies copies, Stream stream, unsigned blocks = 8, unsigned shared_bytes = 0) {
    void* arguments[] = {&copies};
    const CUlaunchConfig config{blocks,  1, 1, 256, 1, 1, shared_bytes, static_cast<CUstream>(stream),
                                nullptr, 0};
    check(driver().cuLaunchKernelEx(&config, late_writer_, arguments, nullptr), "launch");
  }

  static CUstream new_stream() {
    CUstream stream = nullptr;
    check(driver().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "create a stream");
    return stream;
  }

  /// In the strictest mode.
  static CUgraphExec capture(CUstream stream, const std::function<void()>& enqueue) {
    CUgraph graph = nullptr;
    CUgraphExec executable = nullptr;
    check(driver().cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL), "capture");
    enqueue();
    check(driver().cuStreamEndCapture(stream, &graph), "capture");
    check(driver().cuGraphInstantiateWithFlags(&executable, graph, 0), "instantiate");
    return executable;
  }

  static constexpr int kHogBytes = 200 << 10;

 private:
  std::optional<cuda::CurrentContext> current_;
  CUfunction late_writer_ = nullptr;
  std::vector<Buffer> saved_;
};

TEST_F(Streams, NothingIsReadOrWrittenBeforeTheWait) {
  Trial trial(context(), kFullCase);
  for (const ConfigByCard& config : kConfigs) {
    SCOPED_TRACE(name_of(*for_this_card(config)));
    for (const Pdl pdl : {Pdl::automatic, Pdl::off, Pdl::on, Pdl::at_beginning}) {
      for (const bool constant_b : {false, true}) {
        // The writer's copy of c is poison, so a result stored too early is lost.
        std::vector<MirroredMatrix*> late = trial.extras();
        if (constant_b) late.erase(late.begin() + 1);  // scale_b
        late.insert(late.end(), {&trial.a(), constant_b ? &trial.c() : &trial.b()});
        const Copies copies = hide(late);
        const Options options{.pdl = pdl, .constant_b = constant_b, .config = for_this_card(config)};
        context().record([&, own = options](Stream stream) mutable {
          write_late(copies, own.stream = stream);
          trial.enqueue(own);
        })();
        EXPECT_EQ(trial.judge(), kRight) << "pdl " << static_cast<int>(pdl) << ", constant_b " << constant_b;
      }
    }
  }
}

TEST_F(Streams, QuantizeWaitsAndIsWaitedFor) {
  MirroredMatrix x = matrix(DType::bf16, 40, 256, [](auto row, auto) { return 7 << row % 3; });
  const MirroredMatrix ones = matrix(DType::e4m3, 8, 256, [](auto, auto) { return 1; });
  for (const Granularity granularity : {Granularity::tensor, Granularity::token}) {
    const MirroredMatrix q(context(), DType::e4m3, 40, 256);
    const MirroredMatrix scale(context(), DType::f32, granularity == Granularity::token ? 40 : 1, 1);
    MirroredMatrix c(context(), DType::f32, 40, 8);
    const Copies copies = hide({&x});
    context().record([&](Stream stream) {
      write_late(copies, stream);
      quantize(q.device(), scale.device(), x.device(), context(),
               {.granularity = granularity, .stream = stream});
      matmul(c.device(), q.device(), ones.device().transposed(), context(),
             {.scale_a = scale.device(), .constant_b = true, .stream = stream});
    })();
    c.download();
    for (int row = 0; row < 40; ++row) EXPECT_EQ(verify::element(c.host(), row, 7), 256 * (7 << row % 3));
  }
}

TEST_F(Streams, AQuantizeOfNoRowsStillMakesConstantBSafe) {
  Trial trial(context(), kCase);
  const Copies copies = hide({&trial.b()});
  context().record([&](Stream stream) {
    write_late(copies, stream);
    quantize({nullptr, DType::e4m3, 0, 256}, {nullptr, DType::f32, 0, 1}, {nullptr, DType::bf16, 0, 256},
             context(), {.stream = stream});
    trial.enqueue({.constant_b = true, .stream = stream});
  })();
  EXPECT_EQ(trial.judge(), kRight);
}

TEST_F(Streams, AGraphKeepsItsOwnScratch) {
  Trial small(context(), kScratchCase);
  Trial large(
      context(),
      {.m = 600, .n = 700, .k = 2001, .a = {.packed = true}, .b = {.transposed = true, .packed = true}});
  const Replay replay = context().record(
      [&](Stream stream) { small.enqueue({.config = for_this_card(kScratchConfig), .stream = stream}); });
  EXPECT_EQ(large.run({.config = for_this_card({"sm90_skinny-64x64x256-swap-planes2-repack",
                                                "sm100_persistent-64x128x256-swap-planes2-repack"})}),
            kRight);
  std::vector<MirroredMatrix> canaries(8, {context(), DType::f32, 0, 0});
  for (MirroredMatrix& canary : canaries) canary = MirroredMatrix(context(), DType::f32, 0, 0, {}, 1 << 20);
  replay();
  EXPECT_EQ(small.judge(), kRight);
  for (MirroredMatrix& canary : canaries) {
    canary.download();
    EXPECT_TRUE(canary.surroundings_intact());
  }
}

TEST_F(Streams, ScratchIsNotSharedBetweenStreamsOrGraphs) {
  Case other = kScratchCase;
  other.seed = 2;
  std::array trials{Trial(context(), kScratchCase), Trial(context(), other)};
  const std::array streams{new_stream(), new_stream()};
  const auto enqueue = [&](int which) {
    trials[which].enqueue({.pdl = Pdl::no_wait,
                           .constant_b = true,
                           .config = for_this_card(kScratchConfig),
                           .stream = streams[which]});
  };
  const std::array graphs{capture(streams[0], [&] { enqueue(0); }), capture(streams[1], [&] { enqueue(1); })};
  for (int round = 0; round < 100; ++round) {
    for (int call = 0; call < 200; ++call) {
      if (round % 4 == 0) {
        check(driver().cuGraphLaunch(graphs[call % 2], streams[call % 2]), "launch");
      } else {
        enqueue(call % 2);
      }
    }
    for (Trial& trial : trials) ASSERT_EQ(trial.judge(), kRight) << "round " << round;
  }
}

/// Shows that the promises do let kernels overlap, and so that the other tests here can fail.
TEST_F(Streams, ABrokenPromiseIsSeen) {
  Trial trial(context(), kCase);
  for (Options options : {Options{.pdl = Pdl::no_wait}, Options{.constant_b = true}}) {
    const Copies copies = hide({&trial.b()});
    context().record([&](Stream stream) {
      write_late(copies, options.stream = stream);
      trial.enqueue(options);
    })();
    EXPECT_THAT(trial.judge().value_or(""), HasSubstr("nan"));
  }
}

TEST_F(Streams, TheThirdOfAChainSeesTheFirstWhateverTheSecondDoes) {
  Trial second(context(), kCase);
  Trial third(context(), kCase);
  for (const ConfigByCard& config : kConfigs) {
    SCOPED_TRACE(name_of(*for_this_card(config)));
    for (const Pdl middle : {Pdl::on, Pdl::at_beginning, Pdl::no_wait}) {
      for (const Pdl last : {Pdl::on, Pdl::no_wait}) {
        const Copies copies = hide({&third.a(), &third.b()});
        context().record([&](Stream stream) {
          write_late(copies, stream);
          second.enqueue(
              {.pdl = middle, .constant_b = true, .config = for_this_card(config), .stream = stream});
          third.enqueue({.pdl = last, .stream = stream});
        })();
        EXPECT_EQ(second.judge(), kRight);
        EXPECT_EQ(third.judge(), kRight)
            << "pdl " << static_cast<int>(middle) << " then " << static_cast<int>(last);
      }
    }
  }
}

TEST_F(Streams, AKernelIsCompiledDuringAStrictCapture) {
  Trial trial(context(), kCase);
  CUstream stream = new_stream();
  CUgraphExec executable = capture(stream, [&] {
    trial.enqueue(
        {.config = for_this_card({"sm90_persistent-64x24x128-stages3", "sm100_persistent-128x80x128"}),
         .stream = stream});
  });
  check(driver().cuGraphLaunch(executable, stream), "launch");
  EXPECT_EQ(trial.judge(), kRight);
}

TEST_F(Streams, MemoryThatAGraphAllocatesIsAccepted) {
  const auto allocate = driver().library.find<decltype(::cuMemAllocAsync)>("cuMemAllocAsync");
  const auto copy = driver().library.find<decltype(::cuMemcpyAsync)>("cuMemcpyAsync");
  Trial trial(context(), kCase);
  context().record([&](Stream untyped) {
    auto* stream = static_cast<CUstream>(untyped);
    const std::size_t bytes = trial.a().bytes().size();
    CUdeviceptr own = 0;
    check(allocate(&own, bytes, stream), "allocate");
    check(copy(own, reinterpret_cast<CUdeviceptr>(trial.a().device_allocation()), bytes, stream), "copy");
    View a = trial.a().device();
    std::memcpy(static_cast<void*>(&a.data), &own, sizeof own);
    matmul(trial.c().device(), a, trial.b().device(), context(), trial.complete({.stream = stream}));
    check(driver().cuMemFreeAsync(own, stream), "free");
  })();
  EXPECT_EQ(trial.judge(), kRight);
}

TEST_F(Streams, AGraphOutlivesTheContextThatMadeIt) {
  Trial trial(context(), kCase);
  const Replay replay = context().record([&](Stream stream) {
    matmul(trial.c().device(), trial.a().device(), trial.b().device(), Context({.device = "cuda"}),
           trial.complete({.stream = stream}));
  });
  replay();
  EXPECT_EQ(trial.judge(), kRight);
}

TEST_F(Streams, SplitKOnTwoStreamsBesideAKernelThatHoldsMostSms) {
  const Case long_k{.m = 16, .n = 256, .k = 16384, .values = Values::small_integers};
  std::array trials{Trial(context(), long_k), Trial(context(), long_k)};
  ASSERT_GT(plan(trials[0].problem(), context().device()).config.splits(), 1);
  const std::array streams{new_stream(), new_stream(), new_stream()};
  for (int call = 0; call < 20000; ++call) {
    if (call % 500 == 0) write_late({}, streams[2], context().device().units - 4, kHogBytes);
    trials[call % 2].enqueue({.stream = streams[call % 2]});
  }
  for (Trial& trial : trials) EXPECT_EQ(trial.judge(), kRight);
}

TEST_F(Streams, HostMemoryIsRefusedAndTheGpuStaysUsable) {
  Trial trial(context(), kCase);
  EXPECT_THAT(error_of([&] { matmul(trial.c().device(), trial.a().device(), trial.b().host(), context()); }),
              HasSubstr("b must be in memory that the context's GPU can reach"));
  EXPECT_EQ(trial.run(), kRight);
}

TEST_F(Streams, ACallLeavesTheThreadsContextAsItWas) {
  std::thread([&] {
    EXPECT_EQ(Trial(context(), kCase).run(), kRight);
    CUcontext current = nullptr;
    check(driver().cuCtxGetCurrent(&current), "ask");
    EXPECT_EQ(current, nullptr);
  }).join();
}

}  // namespace
}  // namespace matmux::test
