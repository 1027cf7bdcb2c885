#include "backend/hip/graph.hpp"

namespace matmux::hip {
namespace {

Handle capture(const std::function<void(Stream)>& enqueue) {
  const Handle stream = make_stream();
  void* graph = nullptr;
  check(runtime().hipStreamBeginCapture(stream.get(), kCaptureThreadLocal), "begin a capture");
  try {
    enqueue(stream.get());
  } catch (...) {
    if (succeeded(runtime().hipStreamEndCapture(stream.get(), &graph))) runtime().hipGraphDestroy(graph);
    throw;
  }
  check(runtime().hipStreamEndCapture(stream.get(), &graph), "end a capture");
  return {graph, runtime().hipGraphDestroy};
}

Handle instantiate(const Handle& graph) {
  void* executable = nullptr;
  check(runtime().hipGraphInstantiateWithFlags(&executable, graph.get(), 0), "instantiate a graph");
  return {executable, runtime().hipGraphExecDestroy};
}

Handle mark_time() {
  void* created = nullptr;
  check(runtime().hipEventCreate(&created), "create an event");
  Handle event(created, runtime().hipEventDestroy);
  check(runtime().hipEventRecord(event.get(), nullptr), "record an event");
  return event;
}

struct Graph {
  explicit Graph(const std::function<void(Stream)>& enqueue) : captured(capture(enqueue)) {}

  Handle captured;
  Handle executable = instantiate(captured);
};

}  // namespace

Replay record_graph(int ordinal, const std::function<void(Stream)>& enqueue) {
  const CurrentDevice recording(ordinal);
  return [ordinal, graph = std::make_shared<Graph>(enqueue)] {
    const CurrentDevice current(ordinal);
    const Handle start = mark_time();
    check(runtime().hipGraphLaunch(graph->executable.get(), nullptr), "launch a graph");
    const Handle stop = mark_time();
    check(runtime().hipStreamSynchronize(nullptr), "run a graph");
    float milliseconds = 0;
    check(runtime().hipEventElapsedTime(&milliseconds, start.get(), stop.get()), "time a graph");
    return milliseconds * 1e-3;
  };
}

}  // namespace matmux::hip
