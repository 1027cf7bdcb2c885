// This back end has run on models of the hardware only, so it first tries the GPU that it is given.
#pragma once

#include "backend/backend.hpp"
#include "backend/hip/gpu.hpp"

namespace matmux::hip {

/// Ragged, of two steps, and in OCP FP8, which the two chips read in different ways.
Problem known_answer_problem();

/// Throws unless the back end gets that product exactly right. It has a stream of its own, and so stays out
/// of any capture.
void require_known_answer(Backend& backend, Gpu& gpu);

}  // namespace matmux::hip
