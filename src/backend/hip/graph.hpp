#pragma once

#include "backend/hip/runtime.hpp"
#include "matmux/context.hpp"

namespace matmux::hip {

/// Captures what `enqueue` puts on a stream. The time of a replay includes the graph's own launch.
Replay record_graph(int ordinal, const std::function<void(Stream)>& enqueue);

}  // namespace matmux::hip
