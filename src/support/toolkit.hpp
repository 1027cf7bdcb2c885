#pragma once

#include <string>
#include <vector>

#include "support/text.hpp"

namespace matmux {

/// Where a CUDA toolkit library may be: on the loader's path, in $CUDA_HOME, or in the toolkit of the build.
inline std::vector<std::string> toolkit_locations(const std::vector<std::string>& files) {
  std::vector<std::string> locations = files;
  for (const std::string& root : {environment("CUDA_HOME"), std::string(MATMUX_CUDA_ROOT)}) {
    for (const std::string& file : files) {
      for (const char* directory : {"/lib64/", "/lib/"}) {
        if (!root.empty()) locations.push_back(std::string(root).append(directory).append(file));
      }
    }
  }
  return locations;
}

}  // namespace matmux
