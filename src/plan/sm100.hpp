#pragma once

#include "plan/family.hpp"

namespace matmux::sm100 {

/// The data-centre cards. The others of that name have no tensor memory.
inline bool runs_on(const Device& device) {
  return device.platform == Platform::cuda && (device.architecture == 100 || device.architecture == 103);
}

/// How a config's kernel writes a problem's c.
Store store_for(const Config& config, const Problem& p);

}  // namespace matmux::sm100
