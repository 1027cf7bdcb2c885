#pragma once

#include <functional>
#include <mutex>

#include "backend/hip/runtime.hpp"
#include "backend/queue.hpp"
#include "jit/loaded.hpp"

namespace matmux::hip {

/// A GPU's loaded kernels and pool of scratch memory. They last until the process ends, since a caller's
/// graph, or work in a stream, may outlive every Context.
class Gpu {
 public:
  static Gpu& get(int ordinal);
  explicit Gpu(int ordinal) : ordinal_(ordinal) {}

  [[nodiscard]] int ordinal() const { return ordinal_; }

  Kernel kernel(const jit::Source& source, const std::function<std::string()>& compile);

  /// See Queue::borrow.
  Buffer borrow(std::size_t bytes, Stream stream);

 private:
  int ordinal_;
  jit::LoadedKernels<Kernel> kernels_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<std::string>> code_objects_;
  std::once_flag has_pool_;
  void* pool_ = nullptr;
};

/// Kernels on AMD's GPUs never overlap, so every level of PDL is a plain launch.
class HipQueue final : public Queue {
 public:
  HipQueue(Gpu& gpu, Stream stream) : current_(gpu.ordinal()), gpu_(gpu), stream_(stream) {}

  /// The copy is complete when this returns.
  void copy(void* to, const void* from, std::size_t bytes) const;

  void enqueue(Kernel kernel, const Grid& grid, const void* params, const void* hooks) const override;
  [[nodiscard]] Buffer borrow(std::size_t bytes) const override { return gpu_.borrow(bytes, stream_); }
  [[nodiscard]] bool reaches(const void* address) const override;
  [[nodiscard]] bool is_capturing() const override;

 private:
  CurrentDevice current_;
  Gpu& gpu_;
  Stream stream_;
};

}  // namespace matmux::hip
