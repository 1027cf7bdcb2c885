// What a compiled shader and the stand-in know of each other. It includes nothing, so shaders compile fast.
#pragma once

namespace stand_in {

struct Position {
  unsigned x, y, z;
};

/// Memory, as whichever pointer or reference a kernel's parameter is.
struct Bound {
  void* memory;

  template <class T>
  operator T*() const {  // NOLINT(google-explicit-constructor)
    return static_cast<T*>(memory);
  }
  template <class T, class = int T::*>
  operator const T&() const {  // NOLINT(google-explicit-constructor)
    return *static_cast<const T*>(memory);
  }
};

/// Throws std::logic_error: real Metal would crash, or do what it liked.
[[noreturn]] void reject(const char* why);

inline void require(bool condition, const char* why) {
  if (!condition) reject(why);
}

/// One thread of one threadgroup. The members are named as the attributes of a kernel's parameters.
struct Lane {
  void* bytes;
  void* threadgroup_memory;
  Position threadgroup_position_in_grid;
  unsigned short thread_index_in_threadgroup;

  [[nodiscard]] Bound buffer(int index) const { return bound(index == 0 ? bytes : nullptr); }
  [[nodiscard]] Bound threadgroup(int index) const {
    return bound(index == 0 ? threadgroup_memory : nullptr);
  }

 private:
  static Bound bound(void* memory) {
    require(memory != nullptr, "nothing is bound to a kernel's parameter");
    return {memory};
  }
};

void barrier();

enum class Number : char { f16, bf16, f32 };

float widen(Number type, unsigned short bits);
unsigned short narrow(Number type, float value);

struct Tensor {
  void* data;
  Number type;
  int length, lines, pitch;
};

/// A thread's part of a cooperative tensor: 16x16 elements, or for most threads none.
struct Fragment {
  static constexpr int kSide = 16;

  Fragment(int rows, int cols, int simd_groups);

  void multiply(const Tensor& left, const Tensor& right, bool transposes_right, bool is_relaxed);
  void store(const Tensor& to) const;

  bool is_valid;
  int first_row, first_col;
  float elements[kSide * kSide];
};

}  // namespace stand_in
