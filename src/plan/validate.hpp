#pragma once

#include <string_view>

#include "matmux/problem.hpp"

namespace matmux {

/// Checks what holds of any view: its extents, its pointer, and that its offsets can be computed.
void validate(const ConstView& view, std::string_view operation, std::string_view name);

void validate(const Problem& problem, std::string_view operation);

}  // namespace matmux
