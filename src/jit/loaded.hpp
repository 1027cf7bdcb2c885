#pragma once

#include <map>
#include <mutex>
#include <string>

#include "jit/compiler.hpp"

namespace matmux::jit {

/// One device's kernels, by the text of their source. Threads that want one kernel share one compilation, and
/// others are not held up by it.
template <class Handle>
class LoadedKernels {
 public:
  template <class Load>
  Handle get(const std::string& text, const Load& load) {
    Slot& slot = [&]() -> Slot& {
      const std::lock_guard lock(mutex_);
      return slots_[text];
    }();
    const std::lock_guard lock(slot.mutex);
    if (slot.handle == nullptr) slot.handle = load();
    return slot.handle;
  }

 private:
  struct Slot {
    std::mutex mutex;
    Handle handle = nullptr;
  };

  std::mutex mutex_;
  std::map<std::string, Slot> slots_;
};

}  // namespace matmux::jit
