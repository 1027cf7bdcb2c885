// The passes around a family's kernel, for every back end: repacking before it, and the reducer after it.
#pragma once

#include <optional>

#include "plan/family.hpp"

namespace matmux {

/// Whether the device's kernels take operands of any layout as they lie, so that it has no repacking pass.
inline bool reads_any_layout(const Device& device) {
  return device.platform == Platform::cpu || device.platform == Platform::metal;
}

/// See Plan::kernel_problem.
Problem kernel_problem(const Config& config, const Problem& problem);

/// For the list of a grouped product's tiles.
std::int64_t list_bytes(const Config& config, const Problem& problem);

Scratch scratch_for(const Config& config, const Problem& problem);

/// Of the passes alone.
double passes_us(const Config& config, const Problem& problem, const Device& device);

/// The config with K cut into as many planes as fill the device, if that is more than one.
std::optional<Config> with_planes(Config config, const Problem& problem, const Device& device);

}  // namespace matmux
