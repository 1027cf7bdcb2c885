#pragma once

#include "backend/call.hpp"
#include "matmux/device/common/pack_passes.hpp"

namespace matmux::cpu {

void multiply(const Problem& problem, const Config& config, const Schedule& schedule, const Call& call);
void quantize(const Quantization& form, const QuantizeParams& params);

void pack(PackPass pass, const PackParams& params);

}  // namespace matmux::cpu
