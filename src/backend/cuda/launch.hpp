// Enqueues a call's kernels.
#pragma once

#include "backend/cuda/gpu.hpp"
#include "backend/queue.hpp"

namespace matmux::cuda {

class CudaQueue final : public Queue {
 public:
  CudaQueue(Gpu& gpu, Stream stream, Pdl pdl)
      : current_(gpu),
        gpu_(gpu),
        stream_(static_cast<CUstream>(stream)),
        overlaps_(pdl != Pdl::off && gpu.overlaps_launches()) {}

  void multiply(const Prepared& prepared, const KernelInputs& inputs, const void* hooks) const override;
  void enqueue(Kernel kernel, const Grid& grid, const void* params, const void* hooks) const override;
  [[nodiscard]] Buffer borrow(std::size_t bytes) const override { return gpu_.borrow(bytes, stream_); }
  [[nodiscard]] bool reaches(const void* address) const override;
  [[nodiscard]] bool is_capturing() const override;
  [[nodiscard]] bool overlaps() const override { return overlaps_; }

 private:
  CurrentGpu current_;
  Gpu& gpu_;
  CUstream stream_;
  bool overlaps_;
};

}  // namespace matmux::cuda
