// What a user's map and sink see.
#pragma once

#include "matmux/device/common/strided.hpp"

namespace matmux {

/// A place in c, in the caller's terms even where the kernel swapped its operands.
struct Index {
  i64 row, col;
};

/// Neighbours along N, the first of them at a column that is a multiple of their number.
template <int kSize, class T = float>
struct alignas(kSize * sizeof(T)) Vec {
  T lanes[kSize];

  static MATMUX_FN constexpr int size() { return kSize; }
  MATMUX_FN constexpr T& operator[](int i) { return lanes[i]; }
  MATMUX_FN constexpr const T& operator[](int i) const { return lanes[i]; }

  /// One value is also that number, so that `v * gain[at.col]` and `expf(v)` mean what they say.
  // NOLINTNEXTLINE(google-explicit-constructor): a fragment of one value is that value
  MATMUX_FN constexpr operator T() const
    requires(kSize == 1)
  {
    return lanes[0];
  }  // NOLINT(google-explicit-constructor)
};

template <class To, int kSize>
MATMUX_FN Vec<kSize, To> rounded(const Vec<kSize>& values) {
  Vec<kSize, To> narrow;
#ifdef __CUDA_ARCH__
  constexpr bool has_pairs =
      sizeof(To) == 2 || (__CUDA_ARCH__ >= 890 && (is_same_v<To, E4m3> || is_same_v<To, E5m2>));
  if constexpr (has_pairs && sizeof narrow % 4 == 0) {
    u32 words[sizeof narrow / 4] = {};
    for (int i = 0; i < kSize; i += 2)
      words[i * sizeof(To) / 4] |= pack<To>(values[i], values[i + 1]) << i * sizeof(To) % 4 * 8;
    memcpy(&narrow, words, sizeof narrow);
  } else
#endif
  {
    for (int i = 0; i < kSize; ++i) narrow[i] = from_float<To>(values[i]);
  }
  return narrow;
}

/// Rounds `values` and writes them from `to` on: in one instruction, where `to` is aligned to them all.
template <class To, int kSize>
MATMUX_FN void store(To* to, const Vec<kSize>& values) {
  const Vec<kSize, To> narrow = rounded<To>(values);
#ifdef __CUDA_ARCH__
  if (reinterpret_cast<u64>(to) % sizeof narrow == 0) {
    *reinterpret_cast<Vec<kSize, To>*>(to) = narrow;
    return;
  }
#endif
  for (int i = 0; i < kSize; ++i) to[i] = narrow[i];
}

/// A kernel's last parameter has these members. map(Index, float) returns a float; sink(Index, Vec) stores.
struct NoHooks {
  static constexpr bool has_map = false;
  static constexpr bool has_sink = false;
};

constexpr int kMostBuffers = 8;

/// The parameter of hooks that were given as source text.
struct BufferParams {
  Strided<void> buffers[kMostBuffers];
};

/// A named buffer in such text: x(row, col), or x[i] along a buffer of one row or one column. Elements read
/// as float (as int, for the integer types), and may be assigned to.
template <class T>
struct NamedBuffer {
  using Value = conditional_t<is_same_v<T, int> || is_same_v<T, Int8>, int, float>;

  struct Reference {
    T* element;

    MATMUX_FN operator Value() const {  // NOLINT(google-explicit-constructor)
      if constexpr (is_same_v<Value, int>)
        return *element;
      else
        return to_float(*element);
    }
    MATMUX_FN void operator=(Value value) const {  // NOLINT(misc-unconventional-assign-operator)
      if constexpr (is_same_v<Value, int>)
        *element = static_cast<T>(value);
      else
        *element = from_float<T>(value);
    }
    // NOLINTNEXTLINE(misc-unconventional-assign-operator): a proxy assigns to what it refers to
    MATMUX_FN void operator=(const Reference& other) const {
      *this = Value(other);
    }  // NOLINT(misc-unconventional-assign-operator)
  };

  Strided<void> matrix;  ///< the stride along an extent of 1 is zero

  MATMUX_FN Reference operator()(i64 row, i64 col) const { return {matrix.at<T>(row, col)}; }
  MATMUX_FN Reference operator[](i64 i) const { return {matrix.at<T>(i, i)}; }
};

}  // namespace matmux
