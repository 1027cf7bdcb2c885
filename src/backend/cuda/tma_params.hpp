// The launch parameters of the kernels that move their operands by TMA.
#pragma once

#include "backend/queue.hpp"
#include "matmux/device/sm90_sm100/params.hpp"

namespace matmux::cuda {

sm90_sm100::Params tma_params(const Plan& plan, const KernelInputs& inputs, int architecture);

/// Corrects a tensor map that the driver has encoded for `span_bytes` of memory. Drivers set a bit in
/// Blackwell's maps of small strided tensors that then makes loads fault now and again (NVIDIA's release
/// notes for 595.71.05).
inline void correct_tensor_map(sm90_sm100::TensorMap& map, std::int64_t span_bytes, int architecture) {
  constexpr int wrong_bit = 85;
  const bool is_blackwell = architecture == 100 || architecture == 103;
  if (is_blackwell && span_bytes < 128 << 10) map.opaque[wrong_bit / 64] &= ~(u64{1} << wrong_bit % 64);
}

}  // namespace matmux::cuda
