#pragma once

#include <string>

#include "matmux/device/common/epilogue.hpp"
#include "matmux/view.hpp"

namespace matmux::cpu {

/// c = epilogue(a @ b_lines^T) on the calling thread, `depth` of K at a time.
void multiply_tile(const View& c, const ConstView& a, const ConstView& b_lines, int depth,
                   const Epilogue& epilogue);

/// The vector instructions that multiply_tile uses on this machine.
std::string instruction_set();

}  // namespace matmux::cpu
