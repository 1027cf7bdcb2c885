#pragma once

#include <deque>
#include <functional>
#include <mutex>
#include <optional>

#include "backend/metal/objc.hpp"

namespace matmux::metal {

/// The MTLCommandQueue for calls that bring no command buffer. Thread-safe.
class Queue {
 public:
  explicit Queue(Id gpu);

  /// Lets `encode` fill a new command buffer, and commits it, unless that throws.
  Object submit(const std::function<void(Id)>& encode);

  /// Waits for all that was submitted, and throws the first error that Metal has reported since the last
  /// time.
  void finish();

 private:
  /// Frees the finished command buffers, and with them their scratch memory. The lock is held.
  void retire();

  Object queue_;
  std::mutex mutex_;
  std::deque<Object> running_;
  std::optional<std::string> failure_;
};

}  // namespace matmux::metal
