#pragma once

#include "backend/backend.hpp"

namespace matmux::metal {

/// These kernels have not run on hardware, and an update of the system brings a new compiler. So before a GPU
/// is used, a few small ragged products must come out exactly. Throws, saying which did not.
void require_known_answers(Backend& backend);

}  // namespace matmux::metal
