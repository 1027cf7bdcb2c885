// What host and kernel code share. Nothing under device/ includes a system header, which is why a
// kernel compiles in a fraction of a second and needs no toolkit at run time.
#pragma once

#ifdef __CUDACC__
#define MATMUX_FN __host__ __device__ __forceinline__
#define MATMUX_DEVICE __device__ __forceinline__
#else
#define MATMUX_FN inline
#endif

namespace matmux {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

template <class T>
MATMUX_FN constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
MATMUX_FN constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T, class U>
MATMUX_FN constexpr T ceil_div(T value, U divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T, class U>
MATMUX_FN constexpr T round_up(T value, U multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace matmux
