// A back end that has run on models of its hardware only first tries the device that it is given.
#pragma once

#include "backend/backend.hpp"

namespace matmux {

/// A small product of small integers, with a bias, whose FP32 result is exact.
struct KnownAnswer {
  DType type;
  std::string_view config;
  std::int64_t m, n, k;
  bool a_is_k_by_m = false;
  bool b_is_n_by_k = true;
  bool tf32 = false;

  [[nodiscard]] Problem problem() const;
};

/// Where questions are asked. With a stream of its own, it stays out of any capture.
struct ProbeStream {
  Stream stream;
  std::function<Buffer(std::size_t bytes)> allocate;
  /// In either direction, after the stream's work, and complete when it returns.
  std::function<void(void* to, const void* from, std::size_t bytes)> copy;
};

/// Throws, saying which question failed and how, unless the back end answers all exactly.
void require_known_answers(Backend& backend, const ProbeStream& probe,
                           std::span<const KnownAnswer> questions);

}  // namespace matmux
