#pragma once

#include <optional>
#include <string>

#include "comm/cuda/shared_memory.hpp"

namespace matmux::comm {

/// What a test puts in NVSwitch's place, so that the multimem path runs on one GPU.
struct SwitchModel {
  MemoryCalls calls;
  std::string fabric;  ///< a type like Switch<MultimemInstructions>
  std::string source;  ///< that defines it, and goes before every kernel
};

/// For the communicators that are made from now on. It is empty outside tests.
std::optional<SwitchModel>& switch_model();

}  // namespace matmux::comm
