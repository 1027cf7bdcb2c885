#pragma once

#include "backend/call.hpp"
#include "matmux/device/sm90/params.hpp"

namespace matmux::cuda {

/// What a family's kernel is given: the call's own operands and epilogue, or their stand-ins in scratch
/// memory.
struct KernelInputs {
  ConstView a;  ///< (M,K)
  ConstView b;  ///< (N,K)
  BlockScales scales;
  EpilogueParams epilogue;
  Pdl pdl;
  bool constant_b;
};

sm90::Params sm90_params(const Plan& plan, const KernelInputs& inputs);

}  // namespace matmux::cuda
