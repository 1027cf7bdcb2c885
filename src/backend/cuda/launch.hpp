#pragma once

#include "backend/backend.hpp"
#include "backend/cuda/driver.hpp"

namespace matmux::cuda {

/// A loaded kernel, with all that its launches have in common.
struct Prepared {
  CUfunction function;
  Problem problem;
  Config config;
  Schedule schedule;
};

/// Turns a call into the kernel's parameters, and enqueues it. The kernel's context is current.
void launch(const Prepared& prepared, const Call& call);

}  // namespace matmux::cuda
