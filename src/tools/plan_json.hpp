#pragma once

#include <string>

#include "matmux/plan.hpp"

namespace matmux::tools {

/// A plan, and the candidates that lost to it.
std::string plan_json(const Problem& problem, const Device& device, const Plan& chosen);

}  // namespace matmux::tools
