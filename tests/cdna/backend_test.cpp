// What the shared suite does not ask of a back end. CTest runs this on the model, whose GPUs are a gfx942, a
// gfx950, an older chip, and one that silently drops its kernels.
#include <set>

#include "backend/hip/compilers.hpp"
#include "backend/hip/runtime.hpp"
#include "backend/hip/source.hpp"
#include "jit/cache.hpp"
#include "matmux/device/cdna/geometry.hpp"
#include "support/parallel.hpp"
#include "tests/hook_cases.hpp"

namespace matmux::test {
namespace {

class Cdna : public OnEachDevice {};

INSTANTIATE_TEST_SUITE_P(On, Cdna, testing::Values("hip:0", "hip:1"),
                         [](const auto& test) { return test.index == 0 ? "gfx942" : "gfx950"; });

TEST_P(Cdna, OcpAndFnuzMix) {
  for (const auto& [a, b] : {std::pair(DType::e4m3, DType::e4m3fnuz), std::pair(DType::e5m2fnuz, DType::e4m3),
                             std::pair(DType::e4m3fnuz, DType::e5m2)}) {
    EXPECT_EQ(Trial(context(), {9, 70, 300, a, b, DType::e4m3fnuz}).run(), kRight)
        << name_of(a) << name_of(b);
  }
}

TEST_P(Cdna, MapThenSinkSeeEachElementOnce) {
  for (const std::string config :
       {"cdna_tiled-128x128x128-stages2", "cdna_tiled-16x64x256-stages2-planes3"}) {
    Trial trial(context(),
                {.m = 140, .n = 150, .k = 700, .values = Values::small_integers, .bias = DType::f32});
    expect_shifted(trial);
    Visits visits(context(), trial.c().device());
    EXPECT_EQ(trial.run({.epilogue = "v * 2 + (row - col)",
                         .sink = "out(row, col) = v; seen(row, col) = seen(row, col) + 1",
                         .buffers = {{"out", trial.c().device()}, {"seen", visits.view()}},
                         .config = parse_config(config)}),
              kRight);
    EXPECT_TRUE(visits.each_once());
  }
}

TEST_P(Cdna, MistakesAreNamed) {
  Trial trial(context(), {4, 4, 4});
  EXPECT_THAT(error_of([&] { matmul(trial.c().device(), trial.a().host(), trial.b().device(), context()); }),
              HasSubstr("a must be in memory that the context's GPU can reach"));
  EXPECT_THAT(error_of([&] { trial.enqueue({.epilogue = "v * gian"}); }),
              AllOf(HasSubstr("epilogue:1"), HasSubstr("gian")));
}

TEST_P(Cdna, ASplitProductIsCapturedWithItsScratchAndLeavesTheCurrentGpu) {
  Trial trial(context(), {4, 64, 4096});
  ASSERT_GT(plan(trial.problem(), context().device()).scratch.bytes(), 0);
  const Replay replay = context().record([&](Stream stream) {
    const Context made_meanwhile({.device = GetParam()});
    trial.enqueue({.stream = stream});
  });
  EXPECT_NE(trial.judge(), kRight);
  for (int run = 0; run < 2; ++run) {
    replay();
    EXPECT_EQ(trial.judge(), kRight);
  }
  int current = -1;
  hip::runtime().hipGetDevice(&current);
  EXPECT_EQ(current, 0);
}

TEST(Hip, WhatClangPrecompiledServesAMachineWithHiprtc) {
  struct ModelsClang final : jit::Compiler {
    [[nodiscard]] std::string identity() const override { return std::string(hip::kClangIdentity); }
    [[nodiscard]] jit::Compiled compile(const jit::Source& source) const override {
      return hip::hiprtc(942).compile(source);
    }
  };
  const TemporaryDirectory directory;
  const Context context({.device = "hip:0", .cache_directory = directory.path()});
  Trial trial(context, {4, 4, 16, DType::f16});
  const jit::Source source =
      hip::kernel_sources(trial.problem(), plan(trial.problem(), context.device()), context.device())
          .product.value();
  const jit::Cache cache(directory.path(), jit::Cache::Saving::required);
  EXPECT_NE(cache.get(source, ModelsClang()).binary, "");
  EXPECT_EQ(trial.run(), kRight);
  EXPECT_FALSE(cache.find(source, context.compiler()));
}

TEST(Hip, AContextSaysWhyItDeclinesAGpu) {
  const auto reason = [](const char* device) {
    return error_of([&] { const Context context({.device = device}); });
  };
  EXPECT_THAT(reason("hip:2"),
              HasSubstr("must be gfx942 (MI300) or gfx950 (MI350), but Model of MI100 is gfx90x"));
  EXPECT_THAT(reason("hip:3"), AllOf(HasSubstr("failed a small e4m3 product"), HasSubstr("c[0,0] is nan")));
  EXPECT_THAT(reason("hip:6"), HasSubstr("there is no hip:6"));
}

TEST(HipDevice, AChipWithNoNameOfItsOwnIsNamedByWhatItIs) {
  EXPECT_EQ(Context({.device = "hip:4"}).device().name, "AMD gfx942 with 228 CUs and 5325 GB/s");
  EXPECT_EQ(Context({.device = "hip:5"}).device().name, "AMD gfx950 with 256 CUs and 5325 GB/s");
}

/// The catalogue's plain kernels are in check_catalogue.py. These are the ones that need the most registers.
TEST(Clang, EveryFeatureAndPassCompilesWithoutSpills) {
  const EpilogueOps everything{DType::e4m3fnuz,  true, true,        true, DType::bf16,
                               Activation::gelu, true, DType::bf16, true};
  std::vector<Problem> problems = {
      Problem::packed(4096, 4096, 4096, DType::e4m3, everything),
      Problem::packed(4096, 4098, 4096, DType::bf16, {.activation = Activation::swiglu}, true),
      Problem::packed(4096, 4096, 4096, DType::e4m3, {.activation = Activation::swiglu}),
      Problem::packed(4096, 4096, 4097, DType::i8, everything)};
  problems[0].config = problems[1].config = parse_config("cdna_tiled-256x256x128-stages1");
  problems[0].hooks = {.has_map = true, .map = "v * gain[col]", .buffers = {{"gain", DType::f16}}};
  problems[2].a.block_scaled = problems[3].b.block_scaled = true;
  problems[2].config = parse_config("cdna_tiled-128x128x128-stages2");
  problems[3].config = parse_config("cdna_tiled-64x64x256-stages2-planes2-repack");
  for (const Device& device : {target("mi300x"), target("mi355x")}) {
    std::vector<jit::Source> sources = jit::quantize_sources(
        {.granularity = Granularity::tensor, .normalizes = true, .is_aligned = false}, hip::dialect(device));
    sources.push_back(jit::quantize_sources({.in = DType::f32, .normalizes = true}, hip::dialect(device))[0]);
    for (const bool is_aligned : {true, false}) {
      const Quantization with_add{.normalizes = true, .adds_residual = true, .is_aligned = is_aligned};
      sources.push_back(jit::quantize_sources(with_add, hip::dialect(device))[0]);
    }
    for (const Problem& problem : problems) {
      const jit::KernelSources passes = hip::kernel_sources(problem, plan(problem, device), device);
      for (const std::optional<jit::Source>& pass : {passes.repack_a, passes.product, passes.reducer}) {
        if (pass) sources.push_back(*pass);
      }
    }
    parallel_for(std::ssize(sources), [&](std::int64_t i) {
      EXPECT_EQ(hip::clang().compile(sources[i]).slowdown, "") << sources[i].text;
    });
  }
}

TEST(Clang, ReportsSpills) {
  const std::string text = R"(
    extern "C" __attribute__((global)) void kernel(volatile float* data) {
      float held[200];
      _Pragma("unroll") for (float& value : held) value = *data;
      _Pragma("unroll") for (float value : held) *data = value;
    })";
  EXPECT_THAT(hip::clang().compile({"kernel", text, hip::dialect(target("mi300x")).flags}).slowdown,
              AllOf(HasSubstr("spill"), HasSubstr("private_segment")));
}

/// Whether each group of lanes that LDS serves together, given as fours of the first 32, meets each bank
/// once.
bool is_free_of_conflicts(const std::vector<std::vector<int>>& groups, int banks,
                          const std::function<int(int)>& offset_of_lane) {
  for (const int half : {0, 32}) {
    for (const std::vector<int>& fours : groups) {
      std::set<int> met;
      for (const int four : fours) {
        for (int lane = half + 4 * four; lane < half + 4 * four + 4; ++lane)
          met.insert(offset_of_lane(lane) / cdna::kChunkBytes % (banks / 4));
      }
      if (met.size() != 4 * fours.size()) return false;
    }
  }
  return true;
}

TEST(Lds, StagingIsFreeOfBankConflicts) {
  using Layout = cdna::LaneLayout<16, 16, cdna::kSliceBytes, true, false, 2>;
  const std::vector<std::vector<int>> writes = {{0, 1}, {2, 3}, {4, 5}, {6, 7}};
  const std::vector<std::vector<int>> gfx942_reads = {{0, 5}, {1, 4}, {2, 7}, {3, 6}};
  const std::vector<std::vector<int>> gfx950_reads = {{0, 3, 5, 6}, {1, 2, 4, 7}};
  for (const int element : {0, 16}) {
    const auto place = [&](int lane) { return Layout::a_place(lane, element); };
    const auto read = [&](int lane) { return cdna::chunk_offset(64, place(lane).row, place(lane).col / 16); };
    const auto unswizzled = [&](int lane) { return place(lane).row * cdna::kSliceBytes + place(lane).col; };
    EXPECT_TRUE(is_free_of_conflicts(gfx942_reads, 32, read));
    EXPECT_TRUE(is_free_of_conflicts(gfx950_reads, 64, read));
    EXPECT_FALSE(is_free_of_conflicts(gfx950_reads, 64, unswizzled));
  }
  for (const int along : {8, 16, 64}) {
    const auto along_k = [&](int lane) { return cdna::chunk_offset(64, lane / along, lane % along); };
    const auto across_k = [&](int lane) { return cdna::chunk_offset(64, lane % along, lane / along); };
    EXPECT_TRUE(is_free_of_conflicts(writes, 32, along_k));
    EXPECT_TRUE(is_free_of_conflicts(writes, 32, across_k));
  }
}

}  // namespace
}  // namespace matmux::test
