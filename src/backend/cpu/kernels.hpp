#pragma once

#include "backend/call.hpp"

namespace matmux::cpu {

void multiply(const Problem& problem, const Config& config, const Schedule& schedule, const Call& call);
void quantize(const Quantization& form, const QuantizeParams& params);

}  // namespace matmux::cpu
