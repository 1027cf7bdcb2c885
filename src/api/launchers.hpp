#pragma once

#include <memory>
#include <mutex>
#include <shared_mutex>
#include <unordered_map>

#include "backend/backend.hpp"
#include "support/fork.hpp"

namespace matmux {

/// Remembers each problem's launcher, so that only its first call plans.
class Launchers {
 public:
  /// `make` runs outside the lock: it may compile.
  template <class Make>
  std::shared_ptr<const Launcher> get(const Problem& problem, const detail::FusedKernels* fused,
                                      const Make& make) {
    Key key{problem, fused};
    {
      const std::shared_lock lock(mutex_);
      if (const auto found = known_.find(key); found != known_.end()) return found->second;
    }
    const DelayForks delay;
    auto launcher = std::make_shared<const Launcher>(make());
    const std::lock_guard lock(mutex_);
    if (known_.size() >= kCapacity) known_.clear();
    known_.emplace(std::move(key), launcher);
    return launcher;
  }

 private:
  /// A server sees ever new values of M. Forgetting costs a plan each, and no compilation.
  static constexpr std::size_t kCapacity = 1 << 16;

  using Key = std::pair<Problem, const detail::FusedKernels*>;

  struct Hash {
    std::size_t operator()(const Key& key) const {
      const Problem& p = key.first;
      constexpr std::size_t odd = 0x9e3779b97f4a7c15;
      return (static_cast<std::size_t>(p.m) * odd + static_cast<std::size_t>(p.n)) * odd +
             static_cast<std::size_t>(p.k);
    }
  };

  ForkSafeMutex mutex_;
  std::unordered_map<Key, std::shared_ptr<const Launcher>, Hash> known_;
};

}  // namespace matmux
