#include "backend/cuda/source.hpp"

#include <algorithm>
#include <cctype>

#include "support/fail.hpp"

namespace matmux::cuda {
namespace {

std::string element_type(const Operand& operand) {
  if (operand.type == DType::f32) return "float";
  std::string name(name_of(operand.type));
  name.front() = static_cast<char>(std::toupper(name.front()));
  return name;
}

struct Instance {
  std::string_view header;
  std::string_view kernel;
  std::string arguments;  ///< those after the tiling
};

Instance instance_of(const Problem& p, const Plan& plan) {
  const std::string out = element_type(p.c);
  switch (plan.config.family) {
    case Family::sm90_skinny: return {"sm90/skinny.cuh", "sm90::Skinny", out};
    case Family::sm90_persistent:
      return {"sm90/persistent.cuh", "sm90::Persistent",
              out + (plan.schedule.stages_output ? ", sm90::StagedStore" : ", sm90::DirectStore")};
    case Family::sm80_general:
      return {"sm80/general.cuh", "sm80::General",
              fmt::format("{}, {}, {}", element_type(p.a), element_type(p.b), out)};
    case Family::cpu_blocked: break;
  }
  fail(ErrorKind::argument, "{} is not a CUDA kernel", name_of(plan.config.family));
}

std::string identifier(std::string text) {
  std::erase_if(text, [](char letter) { return letter == ' ' || letter == ':'; });
  std::replace_if(
      text.begin(), text.end(), [](char letter) { return letter == '-' || letter == ','; }, '_');
  return text;
}

}  // namespace

jit::Source kernel_source(const Problem& problem, const Plan& plan, const Device& device) {
  const Instance instance = instance_of(problem, plan);
  const Tiling& t = plan.config.tiling;
  const std::string entry = identifier(fmt::format("matmux-{}-{}", name_of(plan.config), instance.arguments));
  const std::string tiling = fmt::format(
      ".m = {}, .n = {}, .k = {}, .swap = {}, .stages = {}, .cluster_m = {}, .cluster_n = {}, .split_k = {}, "
      ".blocks_per_sm = {}",
      t.m, t.n, t.k, t.swap, t.stages, t.cluster_m, t.cluster_n, t.split_k, t.blocks_per_sm);
  const std::string text = fmt::format(R"(#include "matmux/device/{}"
using namespace matmux;
constexpr Tiling kTiling{{{}}};
using Kernel = {}<kTiling, {}>;
extern "C" __global__ __launch_bounds__(Kernel::threads, kTiling.blocks_per_sm)
void {}(const __grid_constant__ Kernel::Params params) {{ Kernel::run(params); }}
)",
                                       instance.header, tiling, instance.kernel, instance.arguments, entry);
  const std::string architecture =
      fmt::format("-arch=sm_{}{}", device.architecture, device.architecture == 90 ? "a" : "");
  return {entry, text, {architecture, "-std=c++20", "--minimal", "--ptxas-options=-v"}};
}

}  // namespace matmux::cuda
