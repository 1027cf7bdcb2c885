#pragma once

#include "backend/call.hpp"
#include "backend/metal/gpu.hpp"

namespace matmux::metal {

/// What a problem's calls have in common.
struct Prepared {
  const Gpu& gpu;
  Problem problem;
  Plan plan;
  Id product = nullptr;
  Id reducer = nullptr;  ///< null without planes
};

/// Adds a call to a command buffer, which from then on holds all that the call needs. If it throws, nothing
/// was added.
void encode(const Prepared& prepared, const Call& call, Id commands);

}  // namespace matmux::metal
