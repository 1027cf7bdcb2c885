#pragma once

#include <memory>
#include <optional>

#include "backend/backend.hpp"
#include "jit/cache.hpp"

namespace matmux::cuda {

/// Opens GPU `ordinal`; without one, the calling thread's current GPU, else the first. Throws, saying why,
/// if the driver, the GPU or NVRTC is missing.
std::shared_ptr<Backend> open(std::optional<int> ordinal, const jit::Cache& cache);

class Gpu;

// Of a back end that open() made.
Gpu& gpu_of(Backend& backend);
void* load_kernel(Backend& backend, const jit::Source& source);

}  // namespace matmux::cuda
