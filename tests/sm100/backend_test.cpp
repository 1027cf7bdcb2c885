// What needs no model: descriptors, planning and compilation; and the model's decoder against Hopper's wgmma.
#include <random>

#include "backend/cuda/driver.hpp"
#include "backend/cuda/nvrtc.hpp"
#include "backend/cuda/tma_params.hpp"
#include "jit/cache.hpp"
#include "matmux/device/sm100/descriptors.hpp"
#include "matmux/device/sm100/geometry.hpp"
#include "tests/fixtures.hpp"
#include "tests/sm100/model/decode.hpp"
#include "timing/suite.hpp"
#include "tools/problem_form.hpp"

namespace matmux::test {
namespace {

const Device& b200() { return target("b200"); }

Problem fp8(std::int64_t m, std::int64_t n, std::int64_t k, const EpilogueOps& ops = {}) {
  return Problem::packed(m, n, k, DType::e4m3, ops);
}

// The words are those that CUTLASS 4.7's UMMA::make_instr_desc and UMMA::SmemDescriptor give.
TEST(Descriptors, AreTheWordsOfCutlass) {
  using enum DType;
  using enum Layout;
  using sm100::instruction_descriptor;
  EXPECT_EQ(instruction_descriptor({bf16}, {bf16}, 128, 256), 0x08400490);
  EXPECT_EQ(instruction_descriptor({f16, mn_major}, {f16}, 256, 96), 0x10188010);
  EXPECT_EQ(instruction_descriptor({bf16}, {bf16, mn_major}, 256, 256), 0x10410490);
  EXPECT_EQ(instruction_descriptor({e4m3}, {e5m2}, 128, 16), 0x08040410);
  EXPECT_EQ(instruction_descriptor({e5m2}, {e4m3}, 256, 224), 0x10380090);
  EXPECT_EQ(instruction_descriptor({f32}, {f32}, 128, 48), 0x080c0910);
  EXPECT_EQ(sm100::operand_descriptor(k_major, 0x1008400), 0x4000404000000840);
  EXPECT_EQ(sm100::operand_descriptor(mn_major, 0x38000), 0x4000404002003800);
}

TEST(Descriptors, DecodeToWhereTmaPutsEachElement) {
  constexpr u32 tile = 0x9400;
  for (const auto& [layout, size] : {std::pair(Layout::k_major, 1U), std::pair(Layout::k_major, 2U),
                                     std::pair(Layout::k_major, 4U), std::pair(Layout::mn_major, 2U)}) {
    const bool is_transposed = layout == Layout::mn_major;
    for (u32 i = 0; i < 256 * 128; i += size) {
      const u32 line = i / 128;
      const u32 k = i % 128 / size;
      const u32 row = is_transposed ? line / 64 * 64 + k : line;
      const u32 byte = is_transposed ? line % 64 * size : k * size;
      const model::Matrix matrix(sm100::operand_descriptor(layout, tile) +
                                 u64{i % 128 / 32} * sm100::descriptor_step(layout));
      ASSERT_TRUE(matrix.is_known);
      ASSERT_EQ(matrix.address(line, k % (32 / size), size, is_transposed),
                tile + row * 128 + (byte ^ row % 8 * 16));
    }
  }
}

TEST(Dispatch, EverySuiteShapeAndTypeIsPlannedOnTheFamilyByTheHeuristic) {
  for (const tools::ProblemForm& form : {tools::ProblemForm{.dtype = "e5m2", .scales = "token"},
                                         {.scales = "block"},
                                         {.dtype = "bf16"},
                                         {.dtype = "f16"}}) {
    for (const Problem& p : form.problems(
             tools::sizes_of(timing::kSuiteShapes, {timing::kSuiteM.begin(), timing::kSuiteM.end()}))) {
      const Plan chosen = plan(p, b200());
      ASSERT_EQ(backend_of(chosen.config.family), "sm100") << describe(p);
      ASSERT_EQ(chosen.source, PlanSource::heuristic) << "no row was measured";
    }
  }
}

TEST(Dispatch, TheHeuristicHasAnAnswerForEveryM) {
  for (const auto [n, k] : timing::kSuiteShapes) {
    for (std::int64_t m = 1; m < 1 << 20; m += 1 + m / 300 * (m / 8)) {
      const Plan chosen = plan(fp8(m, n, k), b200());
      ASSERT_EQ(chosen.config.family, Family::sm100_persistent) << describe(fp8(m, n, k));
      ASSERT_LE(chosen.schedule.blocks, b200().units) << name_of(chosen.config);
    }
  }
}

TEST(Dispatch, SmallMIsSwappedFewTilesAreSplitAndLargeOnesPaired) {
  const Plan decode = plan(fp8(16, 16384, 6656), b200());
  EXPECT_TRUE(decode.config.tiling.swap);
  EXPECT_GE(decode.schedule.blocks, 140);
  EXPECT_GT(plan(fp8(16, 256, 65536), b200()).config.planes, 1);
  const Tiling prefill = plan(fp8(8192, 8192, 8192), b200()).config.tiling;
  EXPECT_EQ(prefill.cluster_m * prefill.cluster_n, 2);
}

TEST(Dispatch, AnOutlierRowComesFirstButOnlyInItsWindow) {
  const TuningTable table = TuningTable::parse(
      "format,device,compiler,dtype,n,k,m_min,m_max,config,us\n"
      "1,NVIDIA B200,,e4m3,4096,4096,9,63,sm100_persistent-128x192x128-cluster2x1,\n",
      "a test");
  for (const std::int64_t m : {8, 9, 63, 64}) {
    const Plan chosen = plan(fp8(m, 4096, 4096), b200(), table);
    EXPECT_EQ(chosen.source == PlanSource::table, m == 9 || m == 63);
    EXPECT_EQ(name_of(chosen.config) == table.rows[0].config, m == 9 || m == 63);
  }
  Problem too_wide = fp8(16, 4096, 4096);
  too_wide.a.block_scaled = true;
  TuningTable for_blocks = table;
  for_blocks.rows[0].dtype = "e4m3-block";
  EXPECT_EQ(plan(too_wide, b200(), for_blocks).source, PlanSource::heuristic);
}

TEST(Dispatch, AResidualComesByTmaAndHooksNeedNoSecondKernel) {
  for (const std::int64_t m : timing::kSuiteM) {
    Problem p = fp8(m, 4096, 4096, {.has_bias = true, .has_residual = true, .residual = DType::bf16});
    p.split_k = 1;
    EXPECT_EQ(plan(p, b200()).spec.store, Store::staged_residual) << m;
    p.hooks = {.has_map = true, .has_sink = true};
    EXPECT_EQ(plan(p, b200()).config.planes, 0) << m;
  }
}

TEST(Dispatch, WhatTheFamilyDeclinesGoesToTheGeneralKernel) {
  for (const DType type : {DType::i8, DType::f32})
    EXPECT_EQ(plan(Problem::packed(512, 512, 512, type, DType::f32), b200()).config.family,
              Family::sm80_general);
  EXPECT_EQ(plan(fp8(512, 512, 512), {Platform::cuda, "a GeForce", 120, 170}).config.family,
            Family::sm80_general);
  for (const auto& [tiling, why] :
       {std::pair("64x64x128", "must be 128"), std::pair("128x48x128-cluster2x1", "of 32"),
        std::pair("128x64x128-cluster1x2", "a pair"), std::pair("128x64x128-split2", "planes"),
        std::pair("128x256x512", "shared memory")}) {
    Problem p = fp8(512, 512, 4096);
    p.config = parse_config(std::string("sm100_persistent-") + tiling);
    EXPECT_THAT(error_of([&] { plan(p, b200()); }), HasSubstr(why));
  }
}

TEST(TensorMaps, OnlySmallOnesOnBlackwellLoseTheBitThatTheDriverSetsWrongly) {
  const auto second_word = [](std::int64_t span_bytes, int architecture) {
    sm90_sm100::TensorMap map{{~u64{0}, ~u64{0}}};
    cuda::correct_tensor_map(map, span_bytes, architecture);
    return ~map.opaque[1];
  };
  EXPECT_EQ(second_word((128 << 10) - 1, 100), 1 << 21);
  EXPECT_EQ(second_word(64, 103), 1 << 21);
  EXPECT_EQ(second_word(128 << 10, 100), 0);
  EXPECT_EQ(second_word(64, 90), 0);
}

/// precompile() throws on a spill.
std::size_t compile_catalogue(int architecture, const Problem& like, std::size_t one_in,
                              std::size_t first = 0) {
  Device device = b200();
  device.architecture = architecture;
  std::vector<Problem> problems = catalogue_problems(device, like);
  std::erase_if(problems, [&](const Problem& p) {
    return p.config->family != Family::sm100_persistent || p.config->planes > 0 || first++ % one_in != 0;
  });
  precompile(device, problems, jit::Cache::default_directory());
  return problems.size();
}

TEST(Compilation, OfTheCatalogueIsCleanForBothChips) {
  EXPECT_GE(compile_catalogue(100, fp8(4096, 4096, 16384), 1), 30);
  EXPECT_GE(compile_catalogue(103, Problem::packed(4096, 4096, 16384, DType::bf16, DType::bf16), 1), 30);
}

TEST(Compilation, OfASpreadIsCleanWithEachFeature) {
  const EpilogueOps everything{DType::bf16,      true, true,        true, DType::bf16,
                               Activation::gelu, true, DType::bf16, true};
  std::vector<Problem> likes{fp8(4096, 4096, 16384, everything),
                             fp8(4096, 4096, 16384, everything),
                             fp8(4096, 4097, 16384),
                             fp8(4096, 4096, 16384, {.out = DType::e4m3, .activation = Activation::swiglu}),
                             Problem::packed(4096, 4096, 16384, DType::f32, DType::f32),
                             Problem::packed(4096, 4096, 16384, DType::f16, EpilogueOps{DType::f16}, true)};
  likes[1].a.block_scaled = likes[2].b.block_scaled = likes[4].tf32 = true;
  for (std::size_t i = 0; i < likes.size(); ++i)
    EXPECT_GE(compile_catalogue(i % 2 == 0 ? 100 : 103, likes[i], 5, i), 2) << describe(likes[i]);
}

/// One wgmma of 64 by 64, on a copy of `image` in shared memory.
constexpr const char* kOneWgmma = R"(
#include "matmux/device/sm90_sm100/tma.cuh"
#include "matmux/device/sm90/wgmma.cuh"
using namespace matmux;
using namespace matmux::sm90;
extern "C" __global__ void kernel(const u8* image, float* sums, u64 rows, u64 cols) {
  __shared__ __align__(1024) u8 copy[32768];
  for (int i = threadIdx.x; i < sizeof copy; i += 128) copy[i] = image[i];
  fence_proxy_async();
  __syncthreads();
  const u32 start = descriptor_address(shared_address(copy));
  float d[32];
  wgmma_fence();
  wgmma<Instruction<OPERAND, OPERAND>>(d, rows + start, cols + start, 0);
  wgmma_commit();
  wgmma_wait<0>(d);
  for (int i = 0; i < 32; ++i)
    sums[(fragment_row() + i / 2 % 2 * 8) * 64 + i / 4 * 8 + fragment_col() + i % 2] = d[i];
})";

/// A matrix descriptor is Hopper's, but for its version.
class Wgmma : public DeviceTest {
 protected:
  void SetUp() override {
    open("cuda:0");
    if (!IsSkipped() && context().device().architecture != 90) GTEST_SKIP() << "needs a Hopper GPU";
  }

  static CUfunction load(const Operand& operand) {
    const std::string text = fmt::format("#define OPERAND (Operand{{DType::{}, Layout({})}})\n{}",
                                         name_of(operand.type), static_cast<int>(operand.layout), kOneWgmma);
    const std::string binary = cuda::nvrtc().compile({"kernel", text, {"-arch=sm_90a", "-std=c++20"}}).binary;
    CUmodule module = nullptr;
    CUfunction kernel = nullptr;
    cuda::check(cuda::driver().cuModuleLoadData(&module, binary.data()), "load");
    cuda::check(cuda::driver().cuModuleGetFunction(&kernel, module, "kernel"), "find");
    return kernel;
  }

  void expect_same(CUfunction kernel, const Operand& operand, MirroredMatrix& image,
                   std::array<u64, 2> descriptors) {
    MirroredMatrix sums(context(), DType::f32, 64, 64, {.packed = true});
    u64 words[] = {reinterpret_cast<u64>(image.device().data), reinterpret_cast<u64>(sums.device().data),
                   descriptors[0] & ~(1ULL << 46), descriptors[1] & ~(1ULL << 46)};
    void* arguments[] = {&words[0], &words[1], &words[2], &words[3]};
    const CUlaunchConfig config{1, 1, 1, 128, 1, 1, 0, nullptr, nullptr, 0};
    cuda::check(cuda::driver().cuLaunchKernelEx(&config, kernel, arguments, nullptr), "launch");
    sums.download();

    const u32 size = size_of(operand.type);
    const auto decoded = [&](u64 descriptor, u32 line, u32 k) {
      const u32 at = model::Matrix(descriptor).address(line, k, size, operand.layout == Layout::mn_major);
      u32 bits = 0;
      std::memcpy(&bits, image.host().address(0, at / size), size);
      return model::value_of(bits, operand.type);
    };
    for (u32 i = 0; i < 64 * 64; ++i) {
      float wanted = 0;
      for (u32 k = 0; k < 32 / size; ++k)
        wanted += decoded(descriptors[0], i / 64, k) * decoded(descriptors[1], i % 64, k);
      ASSERT_EQ(verify::element(sums.host(), i / 64, i % 64), wanted) << fmt::format(
          "{} at {}, by {:x} and {:x}", name_of(operand.type), i, descriptors[0], descriptors[1]);
    }
  }
};

TEST_F(Wgmma, ReadsWhatTheModelDecodes) {
  CUcontext primary = nullptr;
  cuda::check(cuda::driver().cuDevicePrimaryCtxRetain(&primary, 0), "open the GPU");
  const cuda::CurrentContext current(primary);
  std::mt19937_64 random(7);
  for (const Operand operand :
       {Operand{DType::e4m3}, Operand{DType::e5m2}, Operand{DType::f16}, Operand{DType::f32},
        Operand{DType::bf16}, Operand{DType::bf16, Layout::mn_major}}) {
    MirroredMatrix image = matrix(operand.type, 1, 32768 / size_of(operand.type),
                                  [&](auto, auto) { return float(random() % 9) - 4; });
    CUfunction kernel = load(operand);
    const auto any = [&](u64 swizzle) {
      return random() % 8 * 64 | (1 + random() % 2) * 64 << 16 | (1 + random() % 2) * 64 << 32 | 1ULL << 46 |
             swizzle << 62;
    };
    for (u32 round = 0; round < 16; ++round) {
      const u64 own = sm100::operand_descriptor(operand.layout, round * 1024) +
                      u64{round % 4} * sm100::descriptor_step(operand.layout);
      expect_same(kernel, operand, image, {any(round % 4), round < 8 ? any(round / 2) : own});
    }
  }
}

}  // namespace
}  // namespace matmux::test
