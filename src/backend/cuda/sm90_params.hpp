#pragma once

#include "backend/queue.hpp"
#include "matmux/device/sm90/params.hpp"

namespace matmux::cuda {

/// For Hopper's families, and for Blackwell's.
sm90::Params sm90_params(const Plan& plan, const KernelInputs& inputs);

}  // namespace matmux::cuda
