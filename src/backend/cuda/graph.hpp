#pragma once

#include <functional>

#include "backend/cuda/driver.hpp"
#include "matmux/options.hpp"

namespace matmux::cuda {

/// Work captured once between two events, to be replayed and timed.
class TimedGraph {
 public:
  TimedGraph(CUcontext context, const std::function<void(Stream)>& enqueue);
  TimedGraph(const TimedGraph&) = delete;
  TimedGraph& operator=(const TimedGraph&) = delete;
  ~TimedGraph();  // NOLINT(bugprone-exception-escape): driver() throws only on its first use

  /// Returns seconds.
  [[nodiscard]] double replay() const;

 private:
  explicit TimedGraph(CUcontext context) : context_(context) {}

  CUcontext context_;
  CUstream stream_ = nullptr;
  CUevent start_ = nullptr;
  CUevent stop_ = nullptr;
  CUgraph graph_ = nullptr;
  CUgraphExec executable_ = nullptr;
};

}  // namespace matmux::cuda
