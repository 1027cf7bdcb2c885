// The ranks during set-up. A step that fails on one rank must fail on all, or the others would hang.
#pragma once

#include <array>
#include <type_traits>

#include "matmux/communicator.hpp"
#include "support/fail.hpp"

namespace matmux::comm {

/// Thrown on every rank, with one message, at the same point of the set-up.
class Declined : public Error {
 public:
  explicit Declined(const std::string& reason) : Error(ErrorKind::device, reason) {}
};

/// All ranks call each function together.
class Team {
 public:
  static constexpr std::size_t kLongestMessage = 512;

  explicit Team(const Engine& engine) : engine_(engine) {}

  [[nodiscard]] int rank() const { return engine_.rank; }
  [[nodiscard]] int size() const { return engine_.size; }

  template <class T>
  [[nodiscard]] std::vector<T> gather(const T& own) const {
    static_assert(std::is_trivially_copyable_v<T> && sizeof(T) <= kLongestMessage);
    std::vector<T> all(engine_.size);
    engine_.all_gather(std::as_bytes(std::span(&own, 1)), std::as_writable_bytes(std::span(all)));
    return all;
  }

  /// Runs a step that does not call the team, and returns once all have. If it throws on any rank, all throw
  /// Declined.
  template <class Step>
  void together(const Step& step) const {
    std::array<char, kLongestMessage> reason{};
    try {
      step();
    } catch (const std::exception& error) {
      fmt::format_to_n(reason.data(), reason.size() - 1, "on rank {}, {}", rank(), error.what());
    }
    for (const auto& given : gather(reason)) {
      if (given.front() != 0) throw Declined(given.data());
    }
  }

  void meet() const {
    together([] {});
  }

 private:
  const Engine& engine_;
};

}  // namespace matmux::comm
