// A forked child has only the thread that forked. A lock that another thread held stays locked there for
// ever, and so does the guard of a static that it was initialising. These two classes prevent that.
#pragma once

#include <shared_mutex>

namespace matmux {

/// While one exists, a fork in another thread waits, for a few seconds at most. It is for work that may
/// initialise statics, such as opening a device or planning, and is too slow for the path of every call.
class DelayForks {
 public:
  DelayForks();
  DelayForks(const DelayForks&) = delete;
  DelayForks& operator=(const DelayForks&) = delete;
  ~DelayForks();
};

/// A mutex that every fork takes, so that the child finds it free, and what it guards whole. Hold it briefly,
/// and take no other while you do.
class ForkSafeMutex : public std::shared_mutex {
 public:
  ForkSafeMutex();
  ForkSafeMutex(const ForkSafeMutex&) = delete;
  ForkSafeMutex& operator=(const ForkSafeMutex&) = delete;
  ~ForkSafeMutex();
};

}  // namespace matmux
