#pragma once

#include <memory>

#include "backend/cuda/driver.hpp"

namespace matmux::cuda {

/// One GPU's scratch memory, lent in stream order. Thread-safe. It must last until the process ends.
class ScratchPool {
 public:
  virtual ~ScratchPool() = default;

  /// As Gpu::borrow. `context` is the current one.
  virtual std::shared_ptr<void> borrow(std::size_t bytes, CUstream stream, ContextId context) = 0;
};

/// The driver's stream-ordered allocator where the GPU has one. Virtual GPUs, among others, may not.
std::unique_ptr<ScratchPool> make_scratch_pool(CUdevice gpu);

}  // namespace matmux::cuda
