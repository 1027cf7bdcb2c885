#include "backend/cuda/source.hpp"

#include <algorithm>

#include "backend/hook_text.hpp"
#include "support/fail.hpp"

namespace matmux::cuda {
namespace {

std::string text_of(DType type) { return fmt::format("DType::{}", name_of(type)); }

std::string text_of(const Operand& operand) {
  return fmt::format("{{{}, Layout({})}}", text_of(operand.type), static_cast<int>(operand.layout));
}

std::string text_of(const Tiling& t) {
  return fmt::format("Tiling{{{}, {}, {}, {}, {}, {}, {}, {}, {}}}", t.m, t.n, t.k, t.swap, t.stages,
                     t.cluster_m, t.cluster_n, t.split_k, t.blocks_per_sm);
}

std::string text_of(const Mainloop& l) {
  return fmt::format("Mainloop{{{}, {}, {}, {}, {}, {}}}", text_of(l.a), text_of(l.b), l.block_scaled,
                     l.gated, l.fast_accum, l.tf32);
}

std::string text_of(const Steps& s) {
  return fmt::format("FixedSteps<Steps{{{}, {}, {}, {}, {}, Activation::{}, {}, {}, {}, {}}}>",
                     text_of(s.out), s.token_scale, s.channel_scale, s.has_bias, text_of(s.bias),
                     name_of(s.activation), s.has_residual, text_of(s.residual), s.has_out_scale, s.in_fours);
}

std::string text_of(const HookForms& hooks) {
  if (!hooks.has_map && !hooks.has_sink) return "using Hooks = NoHooks;";
  std::string buffers;
  for (std::size_t i = 0; i < hooks.buffers.size(); ++i) buffers += fmt::format(", {{buffers[{}]}}", i);
  const auto buffer_type = [](DType type) { return fmt::format("NamedBuffer<Element<{}>>", text_of(type)); };
  return fmt::format(R"({0}
struct Hooks : BufferParams {{
  static constexpr bool has_map = {1}, has_sink = {2};
  MATMUX_DEVICE float map(Index at, float v) const {{ return users_map(at.row, at.col, v{3}); }}
  template <int kSize> MATMUX_DEVICE void sink(Index at, const Vec<kSize>& v) const {{
    for (int i = 0; i < kSize; ++i) users_sink(at.row, at.col + i, v[i]{3});
  }}
}};)",
                     users_functions(hooks, "MATMUX_DEVICE", buffer_type), hooks.has_map, hooks.has_sink,
                     buffers);
}

jit::Source instantiate(std::string name, std::string_view header, std::string_view kernel,
                        const HookForms& hooks, const Device& device) {
  std::replace(name.begin(), name.end(), '-', '_');
  const std::string entry = "matmux_" + name;
  const std::string text = fmt::format(R"(#include "matmux/device/common/hooks.hpp"
#include "matmux/device/{}"
using namespace matmux;
using Kernel = {};
{}
extern "C" __global__ __launch_bounds__(Kernel::threads, Kernel::blocks_per_sm)
void {}(const __grid_constant__ Kernel::Params params, const __grid_constant__ Hooks hooks) {{ Kernel::run(params, hooks); }}
)",
                                       header, kernel, text_of(hooks), entry);
  const std::string architecture =
      fmt::format("-arch=sm_{}{}", device.architecture, device.architecture == 90 ? "a" : "");
  return {entry,
          text,
          {architecture, "-std=c++20", "--minimal", "--ptxas-options=-v"},
          hooks.has_map || hooks.has_sink};
}

jit::Source product_source(const Plan& plan, const Device& device) {
  const Problem& p = plan.kernel_problem;
  const std::string recipe = fmt::format("{}, {}", text_of(plan.config.tiling), text_of(p.mainloop()));
  const auto make = [&](std::string_view header, const std::string& kernel) {
    const std::string name = fmt::format("{}-{}-{}", name_of(Config{plan.config.family, plan.config.tiling}),
                                         name_of(p.a.type), name_of(p.steps.out));
    jit::Source source = instantiate(name, header, kernel, p.hooks, device);
    source.uses_dynamic_shared_memory = true;
    return source;
  };
  switch (plan.config.family) {
    case Family::sm90_skinny:
      return make("sm90/skinny.cuh", fmt::format("sm90::Skinny<{}, {}>", recipe, text_of(p.steps)));
    case Family::sm90_persistent:
      return make("sm90/persistent.cuh",
                  fmt::format("sm90::Persistent<{}, Store({}), {}>", recipe,
                              static_cast<int>(plan.schedule.store), text_of(p.steps)));
    case Family::sm80_general:
      return make("sm80/general.cuh", fmt::format("sm80::General<{}, {}>", recipe, text_of(p.steps)));
    default: break;
  }
  fail(ErrorKind::argument, "{} is not a CUDA kernel", name_of(plan.config.family));
}

}  // namespace

KernelSources kernel_sources(const Problem& problem, const Plan& plan, const Device& device) {
  KernelSources sources;
  if (plan.scratch.a_bytes + plan.scratch.b_bytes > 0) {
    sources.repack = instantiate("repack", "sm80/repack.cuh",
                                 fmt::format("sm80::Repack<u{}>", 8 * size_of(problem.a.type)), {}, device);
  }
  if (!plan.kernel_problem.hooks.are_compiled) sources.product = product_source(plan, device);
  if (plan.config.planes > 0 && !problem.hooks.are_compiled) {
    const std::string kernel = fmt::format("sm80::Reduce<Element<{}>, {}>",
                                           text_of(problem.mainloop().sum_type()), text_of(problem.steps));
    sources.reducer = instantiate("reduce", "sm80/reduce.cuh", kernel, problem.hooks, device);
  }
  return sources;
}

std::vector<jit::Source> quantize_sources(const Quantization& q, const Device& device) {
  const std::string form = fmt::format("Quantization{{{}, {}, Granularity({}), {}, {}, {}, {}}}",
                                       text_of(q.in), text_of(q.out), static_cast<int>(q.granularity),
                                       q.is_static, q.normalizes, text_of(q.norm_weight), q.is_aligned);
  const auto pass = [&](std::string_view name) {
    return instantiate(fmt::format("quantize_{}", name), "sm80/quantize.cuh",
                       fmt::format("sm80::Quantize<{}, sm80::QuantizePass::{}>", form, name), {}, device);
  };
  if (q.granularity == Granularity::tensor && !q.is_static)
    return {pass("reset_scale"), pass("raise_scale"), pass("write")};
  return {pass("write")};
}

}  // namespace matmux::cuda
