#pragma once

#include <string>

#include "matmux/moe.hpp"
#include "matmux/plan.hpp"

namespace matmux::tools {

/// A plan, and the candidates that lost to it.
std::string plan_json(const Problem& problem, const Device& device, const Plan& chosen);
std::string plan_json(const MoeProblem& layer, const Device& device, const MoePlan& chosen);

}  // namespace matmux::tools
