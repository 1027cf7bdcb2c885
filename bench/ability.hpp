// What a device can multiply, so that a check that is written once can run on every back end.
#pragma once

#include "bench/trial.hpp"

namespace matmux::bench {

/// Whether the planner has a kernel for it.
bool serves(const Problem& problem, const Device& device);

bool takes(const Device& device, DType input, DType output = DType::f32);

/// `wanted` if the device takes it, else the narrowest floating-point type that it does take.
DType input_like(DType wanted, const Device& device);

/// The case, with each type that the device refuses replaced by one that it takes.
Case adapted(Case spec, const Device& device);

}  // namespace matmux::bench
