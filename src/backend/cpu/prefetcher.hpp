#pragma once

#include <cstdint>

#include "matmux/view.hpp"

namespace matmux::cpu {

constexpr int kCacheLine = 64;

/// Asks for a cache line in L2. The address may lie beyond the operand. Unless this is inlined early, GCC
/// takes it for a function without effect, and drops the calls.
[[gnu::always_inline]] inline void prefetch(const void* base, std::int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(base) + bytes), 0, 2);
}

/// Prefetches a matrix a little at a time. A core has room for only a few dozen misses, so asking for much at
/// once stalls it just as loading would. Spread through a kernel's arithmetic, the same requests are free.
class Prefetcher {
 public:
  Prefetcher() = default;
  explicit Prefetcher(const ConstView& matrix) {
    const ConstView runs = matrix.col_stride == 1 ? matrix : matrix.transposed();
    if (runs.empty() || runs.is_packed() || runs.col_stride != 1) return;
    data_ = runs.data;
    runs_left_ = runs.rows;
    stride_ = runs.rows > 1 ? runs.row_stride * size_of(runs.type) : 0;
    run_bytes_ = runs.cols * size_of(runs.type) + kCacheLine - 1;  // A run may start inside a line.
  }

  /// Asks for up to so many lines, and returns how many of those it had no use for.
  int advance(int lines) {
    for (; lines > 0 && runs_left_ > 0; --lines) {
      prefetch(data_, run_ + offset_);
      offset_ += kCacheLine;
      if (offset_ < run_bytes_) continue;
      offset_ = 0;
      run_ += stride_;
      --runs_left_;
    }
    return lines;
  }

 private:
  const void* data_ = nullptr;
  std::int64_t runs_left_ = 0, stride_ = 0, run_bytes_ = 0;
  std::int64_t run_ = 0, offset_ = 0;  ///< in bytes
};

}  // namespace matmux::cpu
