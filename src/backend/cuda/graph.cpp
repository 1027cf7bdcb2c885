#include "backend/cuda/graph.hpp"

namespace matmux::cuda {

// Delegating makes the destructor run even if this body throws.
TimedGraph::TimedGraph(const Gpu& gpu, const std::function<void(Stream)>& enqueue) : TimedGraph(gpu) {
  const CurrentContext current(context_);
  const Driver& cu = driver();
  check(cu.cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING), "create a stream");
  check(cu.cuEventCreate(&start_, CU_EVENT_DEFAULT), "create an event");
  check(cu.cuEventCreate(&stop_, CU_EVENT_DEFAULT), "create an event");
  check(cu.cuStreamBeginCapture(stream_, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL), "begin a capture");
  try {
    // As nodes of the graph, the events leave out the time that its own launch takes.
    check(cu.cuEventRecordWithFlags(start_, stream_, CU_EVENT_RECORD_EXTERNAL), "record an event");
    enqueue(stream_);
    check(cu.cuEventRecordWithFlags(stop_, stream_, CU_EVENT_RECORD_EXTERNAL), "record an event");
  } catch (...) {
    cu.cuStreamEndCapture(stream_, &graph_);
    throw;
  }
  check(cu.cuStreamEndCapture(stream_, &graph_), "end a capture");
  check(cu.cuGraphInstantiateWithFlags(&executable_, graph_, 0), "instantiate a graph");
}

TimedGraph::~TimedGraph() {  // NOLINT(bugprone-exception-escape)
  if (gpu_.was_reset_since(context_id_)) return;
  const CurrentContext current(context_);
  const Driver& cu = driver();
  if (executable_ != nullptr) cu.cuGraphExecDestroy(executable_);
  if (graph_ != nullptr) cu.cuGraphDestroy(graph_);
  if (stop_ != nullptr) cu.cuEventDestroy(stop_);
  if (start_ != nullptr) cu.cuEventDestroy(start_);
  if (stream_ != nullptr) cu.cuStreamDestroy(stream_);
}

double TimedGraph::replay() const {
  if (gpu_.was_reset_since(context_id_))
    fail(ErrorKind::device, "the work cannot be replayed: the GPU was reset after it was recorded");
  const CurrentContext current(context_);
  check(driver().cuGraphLaunch(executable_, nullptr), "launch a graph");
  check(driver().cuStreamSynchronize(nullptr), "run a graph");
  float milliseconds = 0;
  check(driver().elapsed_time(&milliseconds, start_, stop_), "time a graph");
  return milliseconds * 1e-3;
}

}  // namespace matmux::cuda
