#pragma once

#include <functional>

#include "backend/cuda/gpu.hpp"
#include "matmux/options.hpp"

namespace matmux::cuda {

/// Work captured once between two events, to be replayed and timed.
class TimedGraph {
 public:
  TimedGraph(const Gpu& gpu, const std::function<void(Stream)>& enqueue);
  TimedGraph(const TimedGraph&) = delete;
  TimedGraph& operator=(const TimedGraph&) = delete;
  ~TimedGraph();  // NOLINT(bugprone-exception-escape): driver() throws only on its first use

  /// Returns seconds.
  [[nodiscard]] double replay() const;

 private:
  explicit TimedGraph(const Gpu& gpu) : gpu_(gpu), context_(gpu.context()), context_id_(gpu.context_id()) {}

  const Gpu& gpu_;
  CUcontext context_;
  ContextId context_id_;
  CUstream stream_ = nullptr;
  CUevent start_ = nullptr;
  CUevent stop_ = nullptr;
  CUgraph graph_ = nullptr;
  CUgraphExec executable_ = nullptr;
};

}  // namespace matmux::cuda
