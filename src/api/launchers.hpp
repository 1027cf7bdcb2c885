#pragma once

#include <memory>
#include <mutex>
#include <shared_mutex>
#include <unordered_map>

#include "backend/backend.hpp"
#include "matmux/moe.hpp"
#include "support/fork.hpp"

namespace matmux {

using ProductKey = std::pair<Problem, const detail::FusedKernels*>;

struct HashOfSizes {
  std::size_t operator()(const Problem& p) const {
    constexpr std::size_t odd = 0x9e3779b97f4a7c15;
    return (static_cast<std::size_t>(p.m) * odd + static_cast<std::size_t>(p.n)) * odd +
           static_cast<std::size_t>(p.k);
  }
  std::size_t operator()(const ProductKey& key) const { return (*this)(key.first); }
  std::size_t operator()(const MoeProblem& layer) const { return (*this)(layer.gate_up); }
};

/// Remembers each problem's launcher, so that only its first call plans.
template <class Key, class Value>
class Memo {
 public:
  /// `make` runs outside the lock: it may compile.
  template <class Make>
  std::shared_ptr<const Value> get(Key key, const Make& make) {
    {
      const std::shared_lock lock(mutex_);
      if (const auto found = known_.find(key); found != known_.end()) return found->second;
    }
    const DelayForks delay;
    auto value = std::make_shared<const Value>(make());
    const std::lock_guard lock(mutex_);
    if (known_.size() >= kCapacity) known_.clear();
    known_.emplace(std::move(key), value);
    return value;
  }

 private:
  /// A server sees ever new values of M. Forgetting costs a plan each, and no compilation.
  static constexpr std::size_t kCapacity = 1 << 16;

  ForkSafeMutex mutex_;
  std::unordered_map<Key, std::shared_ptr<const Value>, HashOfSizes> known_;
};

using Launchers = Memo<ProductKey, Launcher>;

}  // namespace matmux
