#pragma once

#include <chrono>
#include <condition_variable>
#include <cstring>
#include <mutex>
#include <span>
#include <stdexcept>
#include <vector>

namespace matmux::test {

/// Collectives among the threads of one process, on host memory.
class Exchange {
 public:
  explicit Exchange(int size, std::chrono::milliseconds timeout = std::chrono::minutes(2))
      : filling_(size), timeout_(timeout) {}

  [[nodiscard]] int size() const { return static_cast<int>(filling_.size()); }

  void all_gather(int rank, std::span<const std::byte> own, std::span<std::byte> all) {
    std::byte* next = all.data();
    for (const Bytes& given : trade(rank, own)) next = std::copy(given.begin(), given.end(), next);
  }

  /// Like a real library, it does not notice sizes that differ.
  void all_reduce(int rank, std::span<float> values) {
    const std::vector<Bytes> all = trade(rank, std::as_bytes(values));
    std::fill(values.begin(), values.end(), 0.0F);
    for (const Bytes& given : all) {
      const auto* terms = reinterpret_cast<const float*>(given.data());
      float* sums = values.data();
      for (std::size_t i = 0, count = std::min(values.size(), given.size() / 4); i < count; ++i)
        sums[i] += terms[i];
    }
  }

  /// Ends this rank's waits, and no other's.
  void abort(int rank) {
    const std::lock_guard lock(mutex_);
    aborted_ |= 1U << rank;
    changed_.notify_all();
  }

 private:
  using Bytes = std::vector<std::byte>;

  std::vector<Bytes> trade(int rank, std::span<const std::byte> own) {
    std::unique_lock lock(mutex_);
    filling_[rank].assign(own.begin(), own.end());
    const long round = arrivals_++ / size();
    if (arrivals_ % size() == 0) {
      full_ = filling_;
      changed_.notify_all();
    }
    const auto all_came = [&] { return arrivals_ / size() > round; };
    changed_.wait_for(lock, timeout_, [&] { return all_came() || (aborted_ >> rank & 1) != 0; });
    if (!all_came()) throw std::runtime_error("a rank did not come");
    return full_;
  }

  std::vector<Bytes> filling_, full_;
  std::chrono::milliseconds timeout_;
  long arrivals_ = 0;
  unsigned aborted_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace matmux::test
