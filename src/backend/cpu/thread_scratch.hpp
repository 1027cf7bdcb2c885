#pragma once

#include <hwy/aligned_allocator.h>

#include <cstdint>
#include <new>

namespace matmux::cpu {

/// Memory that a thread keeps from tile to tile. Growing loses the contents.
template <class T>
class ThreadScratch {
 public:
  T* at_least(std::int64_t count) {
    if (count > capacity_) {
      capacity_ = 0;
      memory_ = hwy::AllocateAligned<T>(static_cast<std::size_t>(count));
      if (!memory_) throw std::bad_alloc();
      capacity_ = count;
    }
    return memory_.get();
  }

 private:
  hwy::AlignedFreeUniquePtr<T[]> memory_;
  std::int64_t capacity_ = 0;
};

}  // namespace matmux::cpu
