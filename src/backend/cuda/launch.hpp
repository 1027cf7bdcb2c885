// Turns calls into kernels' parameters, and enqueues them.
#pragma once

#include <array>

#include "backend/call.hpp"
#include "backend/cuda/gpu.hpp"

namespace matmux::cuda {

/// A plan's loaded kernels. A pass that it does not have is null.
struct Prepared {
  Gpu& gpu;
  Problem problem;
  Plan plan;
  CUfunction repack = nullptr;
  CUfunction product = nullptr;
  CUfunction reducer = nullptr;
};

void launch(const Prepared& prepared, const Call& call);

struct Quantizer {
  Gpu* gpu;
  int units;
  std::array<CUfunction, 3> passes{};
  int count = 0;
};

void launch(const Quantizer& quantizer, const QuantizeCall& call);

}  // namespace matmux::cuda
