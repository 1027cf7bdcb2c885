#include "backend/metal/source.hpp"

#include <set>

#include "jit/hook_text.hpp"
#include "support/embedded.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace matmux::metal {
namespace {

/// At run time Metal has no include path, so each header is pasted where it is first named.
// NOLINTNEXTLINE(misc-no-recursion): as deep as the headers nest
std::string pasted(std::string_view header, std::set<std::string_view>& seen) {
  if (!seen.insert(header).second) return {};
  const auto files = embedded_kernel_sources();
  const auto file =
      std::find_if(files.begin(), files.end(), [&](const EmbeddedFile& f) { return f.name == header; });
  if (file == files.end()) fail(ErrorKind::device, "the library was built without {}", header);

  std::string text;
  for (const std::string_view line : split(file->text, '\n')) {
    if (line.starts_with("#include \""))
      text += pasted(split(line, '"')[1], seen);
    else if (!line.starts_with("#pragma once"))
      text.append(line).append("\n");
  }
  return text;
}

std::string text_of(const HookForms& hooks) {
  std::string buffers;
  for (std::size_t i = 0; i < hooks.buffers.size(); ++i) {
    const auto& [name, type] = hooks.buffers[i];
    if (is_fp8(type))
      fail(ErrorKind::type, "matmul: Metal has no FP8, but the buffer {} is {}", name, name_of(type));
    buffers += fmt::format(", {{&p.buffers[{}]}}", i);
  }
  const auto buffer_type = [](DType type) -> std::string {
    return is_integer(type) ? "m5::NamedBuffer<int>" : "m5::NamedBuffer<float>";
  };
  const std::string mapped = fmt::format("users_map(row, col, v{})", buffers);
  return fmt::format(R"({}
struct Hooks {{
  static void store(constant m5::EpilogueParams& p, i64 row, i64 col, float v) {{ {}; }}
}};)",
                     users_functions(hooks, "inline", buffer_type),
                     hooks.has_sink ? fmt::format("users_sink(row, col, {}{})", mapped, buffers)
                                    : fmt::format("m5::write(p.c, row, col, {})", mapped));
}

jit::Source instantiate(const std::string& entry, std::string_view header, std::string_view kernel,
                        const HookForms& hooks) {
  std::set<std::string_view> seen;
  const std::string text = fmt::format(R"(#include <metal_stdlib>
using namespace metal;
{}
using matmux::i64;
namespace m5 = matmux::m5;
using Kernel = {};
{}
kernel void {}(constant Kernel::Params& params [[buffer(0)]], threadgroup float* memory [[threadgroup(0)]],
    uint3 group [[threadgroup_position_in_grid]], ushort lane [[thread_index_in_threadgroup]]) {{
  Kernel::run<Hooks>(params, memory, group, lane);
}}
)",
                                       pasted(header, seen), kernel, text_of(hooks), entry);
  return {entry, text, {}, hooks.has_map || hooks.has_sink};
}

}  // namespace

jit::Source product_source(const Plan& plan) {
  const Problem& p = plan.kernel_problem;
  const Tiling& t = plan.config.tiling;
  const char* element = p.a.type == DType::f16 ? "half" : p.a.type == DType::bf16 ? "bfloat" : "float";
  return instantiate(fmt::format("matmux_product_{}x{}_{}", t.m, t.n, name_of(p.a.type)),
                     "matmux/device/metal/product.hpp",
                     fmt::format("m5::Product<m5::Tile<{}, {}, {}, {}, {}>>", element, t.m, t.n,
                                 b_is_n_by_k(p), p.mainloop().tf32),
                     p.hooks);
}

jit::Source reducer_source(const Problem& problem) {
  return instantiate("matmux_reduce", "matmux/device/metal/reduce.hpp", "m5::Reduce", problem.hooks);
}

}  // namespace matmux::metal
