#pragma once

#include <memory>
#include <optional>

#include "backend/known_answer.hpp"
#include "jit/cache.hpp"

namespace matmux::hip {

/// The product that a GPU must get right before it is used. It has ragged edges and two K steps, and is in
/// OCP FP8, which the two chips handle differently.
constexpr KnownAnswer kKnownAnswers[] = {{DType::e4m3, "cdna_tiled-16x64x256-stages2", 19, 68, 272}};

/// Opens GPU `ordinal`; without one, the calling thread's current GPU. Throws, saying why, if the runtime,
/// the GPU or a compiler is missing, or if the GPU gets a small product wrong.
std::shared_ptr<Backend> open(std::optional<int> ordinal, const jit::Cache& cache);

}  // namespace matmux::hip
