#pragma once

#include "backend/backend.hpp"

namespace matmux::metal {

/// Throws, saying why, unless there is an M5 or later that gets a few small products right.
std::shared_ptr<Backend> open();

}  // namespace matmux::metal
