#pragma once

#include <memory>

#include "backend/backend.hpp"

namespace matmux::cpu {

std::shared_ptr<Backend> open();

}  // namespace matmux::cpu
