#pragma once

#include <memory>
#include <optional>

#include "backend/known_answer.hpp"
#include "jit/cache.hpp"

namespace matmux::cuda {

/// For Blackwell's family: one block and a pair, each with its own store. Both are ragged and wrap the ring.
constexpr KnownAnswer kBlackwellKnownAnswers[] = {
    {DType::e4m3, "sm100_persistent-32x128x512-swap", 19, 68, 6160},
    {DType::bf16, "sm100_persistent-128x256x128-cluster2x1", 139, 148, 456}};

/// Opens GPU `ordinal`; without one, the calling thread's current GPU, else the first. Throws, saying why,
/// if the driver, the GPU or NVRTC is missing, or if a Blackwell card gets a small product wrong.
std::shared_ptr<Backend> open(std::optional<int> ordinal, const jit::Cache& cache);

class Gpu;

// Of a back end that open() made.
Gpu& gpu_of(Backend& backend);
void* load_kernel(Backend& backend, const jit::Source& source);

}  // namespace matmux::cuda
