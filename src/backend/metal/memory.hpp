// A view holds an address, and Metal knows only buffers. This finds the buffer behind an address.
#pragma once

#include <optional>

#include "backend/metal/objc.hpp"
#include "matmux/metal.hpp"

namespace matmux::metal {

/// An MTLBuffer, and the addresses that stand for it.
struct Region {
  Object buffer;
  std::uintptr_t begin;
  std::size_t bytes;
  UInt gpu_begin;
  bool is_shared;  ///< with the CPU

  [[nodiscard]] UInt gpu_address(const void* address) const {
    return gpu_begin + (reinterpret_cast<std::uintptr_t>(address) - begin);
  }
};

/// The adopted buffer that holds all of the range, if there is one. Thread-safe.
std::optional<Region> region_holding(std::uintptr_t begin, std::size_t bytes);

}  // namespace matmux::metal
