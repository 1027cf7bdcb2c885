// NVRTC needs no GPU, so these run everywhere.
#include <set>

#include "backend/cuda/nvrtc.hpp"
#include "backend/cuda/source.hpp"
#include "jit/cache.hpp"
#include "tests/fixtures.hpp"

namespace matmux::test {
namespace {

/// precompile() throws on a spill or serialised wgmma, whether it compiles the kernel or finds it cached. A
/// kernel takes most of a second, so the catalogues are sampled, unless MATMUX_TEST_EVERY_KERNEL is
/// set.
std::size_t compile_catalogue(const char* target_name, const Problem& like, std::size_t one_in = 1) {
  std::vector<Problem> problems = catalogue_problems(target(target_name), like);
  if (std::getenv("MATMUX_TEST_EVERY_KERNEL") != nullptr) one_in = 1;
  std::size_t position = 0;
  std::erase_if(problems, [&](const Problem&) { return position++ % one_in != 0; });
  return precompile(target(target_name), problems, jit::Cache::default_directory());
}

Problem large(DType input, const EpilogueOps& ops, bool b_is_k_by_n = false, std::int64_t n = 4096) {
  return Problem::packed(4096, n, 16384, input, ops, b_is_k_by_n);
}

TEST(Catalogue, CompilesCleanlyForHopper) {
  EXPECT_GE(compile_catalogue("h100", large(DType::e4m3, {}), 3), 47);
  EXPECT_GE(compile_catalogue("h100", large(DType::bf16, {}), 3), 47);
}

TEST(Catalogue, ASpreadOfItCompilesCleanlyWithEachFeature) {
  const EpilogueOps everything{DType::bf16,      true, true,        true, DType::bf16,
                               Activation::gelu, true, DType::bf16, true};
  Problem block_scaled = large(DType::e4m3, {});
  block_scaled.a.block_scaled = block_scaled.b.block_scaled = true;
  Problem tf32 = large(DType::f32, {DType::f32});
  tf32.tf32 = true;
  for (const Problem& like : {large(DType::e5m2, everything),
                              large(DType::e4m3, {.out = DType::e4m3, .activation = Activation::swiglu}),
                              large(DType::f16, {DType::f16}, true), large(DType::i8, {DType::i32}),
                              large(DType::e4m3, {}, false, 4097), block_scaled, tf32}) {
    EXPECT_GE(compile_catalogue("h100", like, 11), 4) << describe(like);
  }
}

TEST(Catalogue, CompilesCleanlyWithEachDecoder) {
  const Problem bf16 = large(DType::bf16, {}), f16 = large(DType::f16, {DType::f16});
  EXPECT_GE(compile_catalogue("h100", bf16.with(packing_of(Format::int4)), 5), 24);
  Problem bytes = bf16;
  bytes.b.type = DType::e4m3;
  for (const Problem& like :
       {f16.with(packing_of(Format::int4, 32, DType::f32, true)),
        large(DType::e4m3, {}).with(packing_of(Format::int4)), bf16.with(packing_of(Format::mxfp4)),
        f16.with(packing_of(Format::nvfp4)), bf16.with(packing_of(Format::lossless)), bytes}) {
    EXPECT_GE(compile_catalogue("h100", like, 15), 4) << describe(like);
    EXPECT_GE(compile_catalogue("a100", like, 3), 2) << describe(like);
  }
}

TEST(Catalogue, CompilesCleanlyForGroupsAndExperts) {
  const Problem wide = Problem::packed(512, 2048, 2048, DType::bf16, {.activation = Activation::swiglu});
  Problem blocks = wide;
  blocks.b = {.type = DType::e4m3, .block_scaled = true};
  for (const Grouping grouping : {Grouping::batched, Grouping::counts, Grouping::offsets}) {
    EXPECT_GE(compile_catalogue("h100", wide.grouped(grouping, 8), 16), 2);
    EXPECT_GE(compile_catalogue("a100", wide.grouped(grouping, 8), 4), 1);
  }
  for (const Problem& gate_up : {wide, blocks, wide.with(packing_of(Format::mxfp4))}) {
    Problem down = gate_up;
    down.k /= 2;
    down.ops.activation = Activation::none;
    for (const std::int64_t tokens : {1, 512}) {
      const MoePlan planned = plan(MoeProblem{gate_up, down, 64, 8}.with_tokens(tokens), target("h100"));
      for (const Problem& like : {planned.gate_up.problem, planned.down.problem})
        EXPECT_GE(compile_catalogue("h100", like, 8), 2) << describe(like);
    }
  }
}

TEST(Catalogue, CompilesCleanlyForOtherCards) {
  for (const DType input : kInputDTypes)
    EXPECT_GE(compile_catalogue("a100", large(input, {default_output(input)}, input == DType::bf16)), 3);
  // What Blackwell's own family declines.
  for (const DType input : {DType::i8, DType::f32, DType::e4m3fnuz})
    EXPECT_GE(compile_catalogue("b200", large(input, {default_output(input)})), 3);
}

TEST(Catalogue, TheNormCompilesCleanlyWithAResidual) {
  for (const DType out : {DType::e4m3, DType::bf16}) {
    for (const DType residual : {DType::bf16, DType::f32}) {
      const Quantization form{.out = out,
                              .normalizes = true,
                              .norm_weight = DType::bf16,
                              .adds_residual = true,
                              .residual = residual};
      const jit::Source source = jit::quantize_sources(form, cuda::dialect(target("h100")))[0];
      EXPECT_EQ(cuda::nvrtc().compile(source).slowdown, "") << name_of(out) << ", " << name_of(residual);
    }
  }
}

/// The text of every kernel that these problems are planned with.
std::set<std::string> sources_for(const Device& device, std::span<const Problem> problems) {
  std::set<std::string> texts;
  for (const Problem& problem : problems) {
    const jit::KernelSources sources = cuda::kernel_sources(problem, plan(problem, device), device);
    for (const auto& source : sources.all()) {
      if (source) texts.insert(source->text);
    }
  }
  return texts;
}

TEST(Precompile, CoversWhatIsPlannedAtAnySize) {
  std::vector<Problem> planned;
  for (const std::int64_t m : {1, 16, 100, 1000}) {
    for (const std::int64_t n : {64, 4096}) {
      for (const std::int64_t k : {256, 4096, 1 << 18})
        planned.push_back(Problem::packed(m, n, k, DType::e4m3, DType::bf16));
    }
  }
  for (const char* name : {"a100", "h100", "b200"}) {
    const std::set<std::string> compiled =
        sources_for(target(name), catalogue_problems(target(name), large(DType::e4m3, {})));
    EXPECT_TRUE(std::ranges::includes(compiled, sources_for(target(name), planned))) << name;
  }
}

TEST(Precompile, ASlowKernelIsAnErrorUnlessTheCallerTakesItsName) {
  Problem problem = large(DType::bf16, {});
  problem.hooks = {.has_map = true, .map = "[&] { volatile float held[8] = {v}; return held[col % 8]; }()"};
  const TemporaryDirectory cache;
  std::vector<std::string> slowed;
  const auto take = [&](std::string_view kernel) { slowed.emplace_back(kernel); };
  EXPECT_EQ(precompile(target("h100"), {&problem, 1}, cache.path(), {}, take), 1);
  EXPECT_THAT(slowed, testing::ElementsAre(HasSubstr("sm90_persistent")));
  EXPECT_THAT(error_of([&] { precompile(target("h100"), {&problem, 1}, cache.path()); }),
              HasSubstr("stack frame"));
}

jit::Compiled compile(const std::string& body) {
  const std::string text =
      "#include \"matmux/device/sm90/wgmma.cuh\"\nusing namespace matmux::sm90;\n" + body;
  return cuda::nvrtc().compile({"kernel", text, {"-arch=sm_90a", "-std=c++20", "--ptxas-options=-v"}});
}

TEST(Nvrtc, ReportsSpills) {
  const jit::Compiled compiled = compile(R"(
    extern "C" __global__ __launch_bounds__(1024, 2) void kernel(volatile float* data) {
      float held[100];
      for (float& value : held) value = *data;
      for (float value : held) *data = value;
    })");
  EXPECT_THAT(compiled.slowdown, HasSubstr("spill"));
}

TEST(Nvrtc, ReportsSerialisedWgmma) {
  const jit::Compiled compiled = compile(R"(
    extern "C" __global__ void kernel(float* out, unsigned long long descriptor) {
      float d[4] = {};
      wgmma_fence();
      wgmma<Instruction<matmux::Operand{}, matmux::Operand{}>>(d, descriptor, descriptor, 0);
      d[0] *= out[1];
      wgmma<Instruction<matmux::Operand{}, matmux::Operand{}>>(d, descriptor, descriptor, 1);
      wgmma_commit();
      out[2] = d[1];
      wgmma_wait<0>(d);
      out[0] = d[0];
    })");
  EXPECT_THAT(compiled.slowdown, HasSubstr("serialized"));
}

TEST(Nvrtc, PassesOnTheCompilersMessage) {
  EXPECT_THAT(error_of([] { compile("__global__ void kernel() { no_such_name(); }"); }),
              HasSubstr("no_such_name"));
}

}  // namespace
}  // namespace matmux::test
