#pragma once

#include <string>
#include <vector>

namespace matmux {

/// Where a library of the CUDA toolkit may be, in the order in which to try: on the loader's path, in
/// $CUDA_HOME, in NVIDIA's wheels beside our own, in /usr/local/cuda, and where the build found it.
std::vector<std::string> toolkit_locations(const std::vector<std::string>& files);

}  // namespace matmux
