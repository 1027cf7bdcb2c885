// What a device can multiply, so that a check that is written once can run on every back end.
#pragma once

#include "verify/trial.hpp"

namespace matmux::verify {

/// Whether the planner has a kernel for it.
bool has_kernel(const Problem& problem, const Device& device);

bool supports_types(const Device& device, DType input, DType output = DType::f32);

/// `wanted` if the device takes it, else the narrowest floating-point type that it does take.
DType nearest_supported_input(DType wanted, const Device& device);

/// The case, with each type that the device refuses replaced by one that it takes.
Case with_supported_types(Case spec, const Device& device);

/// Whether the device takes a case's b, if that is packed or narrower than a.
bool supports_weight(const Device& device, const Case& spec);

}  // namespace matmux::verify
