#include "jit/instantiate.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "jit/hook_text.hpp"
#include "plan/family.hpp"
#include "plan/groups.hpp"
#include "plan/spec_text.hpp"

namespace matmux::jit {
namespace {

std::string text_of(const HookForms& hooks) {
  if (!hooks.has_map && !hooks.has_sink) return "using Hooks = NoHooks;";
  std::string buffers;
  for (std::size_t i = 0; i < hooks.buffers.size(); ++i) buffers += fmt::format(", {{buffers[{}]}}", i);
  const auto buffer_type = [](DType type) {
    return fmt::format("NamedBuffer<Element<{}>>", source_text(type));
  };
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

Source product_source(const Plan& plan, const Dialect& dialect) {
  const Problem& p = plan.kernel_problem;
  const std::string name = fmt::format("{}-{}-{}", name_of(Config{plan.config.family, plan.config.tiling}),
                                       tuning_kind(plan.spec.loop), name_of(p.ops.out));
  const KernelSource& kernel = rules_of(plan.config.family).source;
  return instantiate(name, kernel.header, fmt::format("{}<{}>", kernel.name, source_text(plan.spec)), p.hooks,
                     dialect);
}

}  // namespace

Source instantiate(std::string name, std::string_view header, std::string_view kernel, const HookForms& hooks,
                   const Dialect& dialect) {
  std::replace(name.begin(), name.end(), '-', '_');
  const std::string entry = "matmux_" + name;
  const std::string text = fmt::format(R"(#include "matmux/device/common/hooks.hpp"
#include "matmux/device/{0}"
using namespace matmux;
using Kernel = {1};
{2}
extern "C" {3}
void {4}(const {5} Kernel::Params params, const {5} Hooks hooks) {{ Kernel::run(params, hooks); }}
)",
                                       header, kernel, text_of(hooks), dialect.kernel_attributes, entry,
                                       dialect.parameter_attributes);
  return {entry, text, dialect.flags, hooks.has_map || hooks.has_sink};
}

KernelSources kernel_sources(const Problem& problem, const Plan& plan, const Dialect& dialect) {
  KernelSources sources;
  const auto repack = [&](const Operand& operand) {
    return instantiate("repack", "simt/repack.cuh",
                       fmt::format("simt::Repack<u{}>", 8 * size_of(operand.type)), {}, dialect);
  };
  if (plan.scratch.a_bytes > 0) sources.repack_a = repack(problem.a);
  if (plan.scratch.b_bytes > 0) sources.repack_b = repack(problem.b);
  if (!plan.kernel_problem.hooks.are_compiled) sources.product = product_source(plan, dialect);
  if (plan.config.planes > 0 && !problem.hooks.are_compiled) {
    const std::string kernel =
        fmt::format("simt::Reduce<Element<{}>, StaticOps<{}>>", source_text(problem.mainloop().sum_type()),
                    source_text(problem.ops));
    sources.reducer = instantiate("reduce", "simt/reduce.cuh", kernel, problem.hooks, dialect);
  }
  if (plan.scratch.list_bytes > 0) {
    sources.list_tiles =
        instantiate("list_tiles", "simt/route.cuh",
                    fmt::format("simt::ListTiles<Grouping::{}>", name_of(problem.grouping)), {}, dialect);
  }
  return sources;
}

Source route_source(const Dialect& dialect) {
  return instantiate("route", "simt/route.cuh", "simt::Route", {}, dialect);
}

Source combine_source(DType terms, const EpilogueOps& ops, const Dialect& dialect) {
  return instantiate(
      "combine", "simt/combine.cuh",
      fmt::format("simt::Combine<Element<{}>, StaticOps<{}>>", source_text(terms), source_text(ops)), {},
      dialect);
}

Source pack_source(PackPass pass, const Dialect& dialect) {
  return instantiate("pack", "simt/pack.cuh", fmt::format("simt::Pack<{}>", source_text(pass)), {}, dialect);
}

std::vector<Source> quantize_sources(const Quantization& q, const Dialect& dialect) {
  const std::string form = source_text(q);
  const auto pass = [&](std::string_view name) {
    return instantiate(fmt::format("quantize_{}", name), "simt/quantize.cuh",
                       fmt::format("simt::Quantize<{}, simt::QuantizePass::{}>", form, name), {}, dialect);
  };
  if (q.granularity == Granularity::tensor && !q.is_static)
    return {pass("reset_scale"), pass("raise_scale"), pass("write")};
  return {pass("write")};
}

}  // namespace matmux::jit
