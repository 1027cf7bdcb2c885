#pragma once

#include "backend/call.hpp"
#include "matmux/device/common/pack_passes.hpp"

namespace matmux::cpu {

void multiply(const Problem& problem, const Config& config, const Schedule& schedule, const Call& call);
void multiply_groups(const Problem& problem, const Plan& plan, const Device& device, const Call& call);
void route(const RouteParams& params);
void combine(DType terms, const CombineParams& params);

void quantize(const Quantization& form, const QuantizeParams& params);

void pack(PackPass pass, const PackParams& params);

}  // namespace matmux::cpu
