#pragma once

#include <memory>
#include <optional>

#include "backend/backend.hpp"
#include "jit/cache.hpp"

namespace matmux::hip {

/// Opens GPU `ordinal`; without one, the calling thread's current GPU. Throws, saying why, if the runtime,
/// the GPU or a compiler is missing, or if the GPU gets a small product wrong.
std::shared_ptr<Backend> open(std::optional<int> ordinal, const jit::Cache& cache);

}  // namespace matmux::hip
