#pragma once

#include "matmux/device.hpp"

namespace matmux::sm100 {

/// The data-centre cards. The others of that name have no tensor memory.
inline bool runs_on(const Device& device) {
  return device.platform == Platform::cuda && (device.architecture == 100 || device.architecture == 103);
}

}  // namespace matmux::sm100
