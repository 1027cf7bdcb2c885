// NVRTC needs no GPU, so these run everywhere.
#include "backend/cuda/nvrtc.hpp"
#include "jit/cache.hpp"
#include "tests/fixtures.hpp"

namespace matmux::test {
namespace {

/// precompile() throws on a spill or serialised wgmma, whether it compiles the kernel or finds it cached.
std::size_t compile_catalogue(const char* target_name, DType input, DType output) {
  const Device& device = target(target_name);
  return precompile(device, catalogue_problems(device, input, output), jit::Cache::default_directory());
}

TEST(Catalogue, CompilesCleanlyForHopper) {
  for (const DType output : kOutputDTypes) {
    EXPECT_GE(compile_catalogue("h100", DType::e4m3, output), catalogue(target("h100")).size());
  }
}

TEST(Catalogue, CompilesCleanlyForOtherCardsAndTypes) {
  for (const char* name : {"a100", "h100", "b200"}) {
    for (const DType input : kDTypes) EXPECT_GE(compile_catalogue(name, input, default_output(input)), 2);
  }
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
      wgmma_begin();
      wgmma(d, descriptor, descriptor, 0);
      d[0] *= out[1];
      wgmma(d, descriptor, descriptor, 1);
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
