// Files that the build copies into the library (cmake/Embed.cmake).
#pragma once

#include <span>

namespace matmux {

struct EmbeddedFile {
  const char* name;
  const char* text;
};

/// Everything under include/matmux/device, named as it is included.
std::span<const EmbeddedFile> embedded_kernel_sources();

std::span<const EmbeddedFile> embedded_tuning_tables();

}  // namespace matmux
