#pragma once

#include <map>
#include <mutex>

#include "backend/metal/objc.hpp"
#include "jit/compiler.hpp"
#include "matmux/device.hpp"

namespace matmux::metal {

/// The MTLDevice, and the kernels that were compiled for it. Thread-safe.
class Gpu {
 public:
  /// Throws unless it is an M5 or later.
  Gpu();

  [[nodiscard]] Id get() const { return gpu_.get(); }
  [[nodiscard]] const Device& device() const { return device_; }

  [[nodiscard]] Object new_buffer(std::size_t bytes, UInt options) const;

  /// An MTLComputePipelineState, which lasts as long as this does. Metal has a disk cache of its own.
  Id pipeline(const jit::Source& source);

 private:
  struct Slot {
    std::mutex mutex;
    Object pipeline;
  };

  [[nodiscard]] Object compile(const jit::Source& source) const;

  Object gpu_;
  Device device_;
  std::mutex mutex_;
  std::map<std::string, Slot> pipelines_;
};

}  // namespace matmux::metal
