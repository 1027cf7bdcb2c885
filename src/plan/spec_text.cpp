#include "plan/spec_text.hpp"

#include <fmt/format.h>

#include <type_traits>

#include "matmux/pack.hpp"
#include "matmux/plan.hpp"
#include "plan/groups.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace matmux {
namespace {

std::string text_of(bool flag) { return flag ? "true" : "false"; }
std::string text_of(int number) { return std::to_string(number); }
std::string text_of(DType type) { return fmt::format("DType::{}", name_of(type)); }
std::string text_of(Activation activation) { return fmt::format("Activation::{}", name_of(activation)); }
std::string text_of(Grouping grouping) { return fmt::format("Grouping::{}", name_of(grouping)); }

/// Defines text_of() for an enumeration, whose names must be listed in their order.
#define MATMUX_ENUMERATORS(Enum, ...)                                                        \
  std::string text_of(Enum value) {                                                          \
    return fmt::format(#Enum "::{}", trim(split(#__VA_ARGS__, ',').at(std::size_t(value)))); \
  }

MATMUX_ENUMERATORS(Layout, k_major, mn_major, k_major_unaligned, strided)
MATMUX_ENUMERATORS(Store, rows, staged, staged_residual, staged_bytes, staged_words)
MATMUX_ENUMERATORS(Specialization, none, linear, full)
MATMUX_ENUMERATORS(Format, plain, int4, mxfp4, nvfp4, lossless)
MATMUX_ENUMERATORS(PackPass, find_peak, quantize, lay_out, restore, count_exceptions, compress, copy, unpack)
MATMUX_ENUMERATORS(Granularity, tensor, token, group)

template <class... Values>
std::string initialiser(std::string_view type, std::string_view names, const Values&... values);

/// Defines text_of() for a struct, all of whose fields must be listed in their order.
#define MATMUX_FIELDS(Struct, ...)                          \
  std::string text_of(const Struct& described) {            \
    const auto& [__VA_ARGS__] = described;                  \
    return initialiser(#Struct, #__VA_ARGS__, __VA_ARGS__); \
  }

MATMUX_FIELDS(Tiling, m, n, k, swap, stages, cluster_m, cluster_n, split_k, blocks_per_sm, turns, slices)
MATMUX_FIELDS(Packing, format, scale_depth, scale_type, has_zeros)
MATMUX_FIELDS(Operand, type, layout, block_scaled, packing)
MATMUX_FIELDS(Mainloop, a, b, gated, fast_accum, tf32, grouping, wide_a)
MATMUX_FIELDS(EpilogueOps, out, token_scale, channel_scale, has_bias, bias, activation, has_residual,
              residual, has_out_scale, vectorized, has_limit, interleaved)
MATMUX_FIELDS(KernelSpec, tiling, loop, store, epilogue, specialization)
MATMUX_FIELDS(Quantization, in, out, granularity, is_static, normalizes, norm_weight, adds_residual, residual,
              is_aligned, scatters)

template <class... Values>
std::string initialiser(std::string_view type, std::string_view names, const Values&... values) {
  std::string fields;
  const auto each_name = split(names, ',');
  auto name = each_name.begin();
  ((fields += fmt::format("{}.{} = {}", fields.empty() ? "" : ", ", trim(*name++), text_of(values))), ...);
  return fmt::format("{}{{{}}}", type, fields);
}

}  // namespace

std::string source_text(PackPass pass) { return text_of(pass); }
std::string source_text(DType type) { return text_of(type); }
std::string source_text(const EpilogueOps& ops) { return text_of(ops); }
std::string source_text(const KernelSpec& spec) { return text_of(spec); }
std::string source_text(const Quantization& form) { return text_of(form); }

std::string describe(const KernelSpec& spec) { return text_of(spec); }

std::string tuning_kind(const Mainloop& loop) {
  // Layouts, gates and TF32 are left out: a config that they rule out is passed over, and the rest keep their
  // order.
  [[maybe_unused]] const auto& [a, b, gated, fast_accum, tf32, grouping, wide_a] = loop;
  [[maybe_unused]] const auto& [type, layout, block_scaled, packing] = b;
  [[maybe_unused]] const auto& [format, scale_depth, scale_type, has_zeros] = packing;
  std::string kind(name_of(a.type));
  if (loop.decodes_b()) kind.append("-").append(packing.is_packed() ? name_of(format) : name_of(type));
  if (format == Format::int4 && scale_depth != kUnitDepth) kind += fmt::format("-g{}", scale_depth);
  if (loop.block_scaled()) kind += "-block";
  if (fast_accum) kind += "-fast_accum";
  if (grouping != Grouping::none) kind.append("-").append(name_of(grouping));
  return kind;
}

}  // namespace matmux
