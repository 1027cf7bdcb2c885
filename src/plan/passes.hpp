// The passes around a family's kernel, for every back end: repacking before it, and the reducer after it.
#pragma once

#include <optional>

#include "plan/family.hpp"

namespace matmux {

/// See Plan::kernel_problem.
Problem kernel_problem(const Config& config, const Problem& problem);

Scratch scratch_for(const Config& config, const Problem& problem);

/// Of the passes alone.
double passes_us(const Config& config, const Problem& problem, const Device& device);

/// The config with K cut into as many planes as fill the device, if that is more than one.
std::optional<Config> with_planes(Config config, const Problem& problem, const Device& device);

}  // namespace matmux
