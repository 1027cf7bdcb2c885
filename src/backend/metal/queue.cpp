#include "backend/metal/queue.hpp"

#include "support/fail.hpp"

namespace matmux::metal {

Queue::Queue(Id gpu) {
  const AutoreleasePool pool;
  queue_ = Object(send<Id>(gpu, "newCommandQueue"));
  if (!queue_) fail(ErrorKind::device, "Metal could not make a command queue");
}

Object Queue::submit(const std::function<void(Id)>& encode) {
  const AutoreleasePool pool;
  Object commands = Object::retain(send<Id>(queue_.get(), "commandBuffer"));
  if (!commands) fail(ErrorKind::device, "Metal could not make a command buffer");
  encode(commands.get());
  const std::lock_guard lock(mutex_);
  retire();
  running_.push_back(commands);
  send(commands.get(), "commit");
  return commands;
}

void Queue::finish() {
  const AutoreleasePool pool;
  std::unique_lock lock(mutex_);
  const std::deque<Object> awaited = running_;
  lock.unlock();
  for (const Object& commands : awaited) send(commands.get(), "waitUntilCompleted");
  lock.lock();
  retire();
  if (const auto failure = std::exchange(failure_, std::nullopt))
    fail(ErrorKind::device, "Metal could not finish its work: {}", *failure);
}

void Queue::retire() {
  for (; !running_.empty(); running_.pop_front()) {
    Id oldest = running_.front().get();
    const auto status = send<UInt>(oldest, "status");
    if (status < kCommandBufferStatusCompleted) return;
    if (status == kCommandBufferStatusError && !failure_)
      failure_ = description_of(send<Id>(oldest, "error"));
  }
}

}  // namespace matmux::metal
