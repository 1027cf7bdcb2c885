#pragma once

#include "matmux/error.hpp"

namespace matmux {

/// The machine has no GPU that a back end is meant for. Any other error as a back end opens means that there
/// is one, and that something is wrong with it. Tests may skip for this error alone.
class AbsentDevice : public Error {
 public:
  explicit AbsentDevice(const std::string& cause) : Error(ErrorKind::device, "no suitable GPU: " + cause) {}
};

}  // namespace matmux
