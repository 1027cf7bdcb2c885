// The few lines that instantiate a kernel template for a call, in CUDA or in HIP.
#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "jit/compiler.hpp"
#include "matmux/device/common/pack_passes.hpp"
#include "matmux/device/common/quantize.hpp"
#include "matmux/plan.hpp"

namespace matmux::jit {

/// What differs between CUDA and HIP.
struct Dialect {
  std::string_view kernel_attributes;  ///< may refer to `Kernel`
  std::string_view parameter_attributes;
  std::vector<std::string> flags;
};

/// `kernel` is a type from `header`, which lies under matmux/device.
Source instantiate(std::string name, std::string_view header, std::string_view kernel, const HookForms& hooks,
                   const Dialect& dialect);

/// Each is absent where the plan has no such pass, or where the caller's compiler made it, with the lambdas.
struct KernelSources {
  std::optional<Source> repack_a, repack_b, product, reducer, list_tiles;

  [[nodiscard]] auto all() const { return std::array{repack_a, repack_b, product, reducer, list_tiles}; }
};

KernelSources kernel_sources(const Problem& problem, const Plan& plan, const Dialect& dialect);

Source route_source(const Dialect& dialect);
Source combine_source(DType terms, const EpilogueOps& ops, const Dialect& dialect);

Source pack_source(PackPass pass, const Dialect& dialect);

/// In the order of their launches.
std::vector<Source> quantize_sources(const Quantization& form, const Dialect& dialect);

}  // namespace matmux::jit
