// What host and kernel code share. Nothing under device/ includes a system header, which is why a
// kernel compiles in a fraction of a second and needs no toolkit at run time.
#pragma once

#ifdef __HIP__
#define MATMUX_FN __attribute__((host, device, always_inline)) inline
#define MATMUX_DEVICE __attribute__((device, always_inline)) inline
#elif defined(__CUDACC__)
#define MATMUX_FN __host__ __device__ __forceinline__
#define MATMUX_DEVICE __device__ __forceinline__
#else
#define MATMUX_FN inline
#endif

// Metal has no long long, and keeps its constants in an address space of their own.
#ifdef __METAL_VERSION__
#define MATMUX_CONSTANT constexpr constant
#define MATMUX_LONG long
#else
#define MATMUX_CONSTANT inline constexpr
#define MATMUX_LONG long long
#endif

namespace matmux {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned MATMUX_LONG;
using Int8 = signed char;
using i64 = MATMUX_LONG;

template <class T, class U>
MATMUX_CONSTANT bool is_same_v = false;
template <class T>
MATMUX_CONSTANT bool is_same_v<T, T> = true;

template <bool kCondition, class Then, class Otherwise>
struct Conditional {
  using Type = Then;
};
template <class Then, class Otherwise>
struct Conditional<false, Then, Otherwise> {
  using Type = Otherwise;
};
template <bool kCondition, class Then, class Otherwise>
using conditional_t = typename Conditional<kCondition, Then, Otherwise>::Type;

template <class T>
MATMUX_FN constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
MATMUX_FN constexpr T max(T a, T b) {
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

#ifdef __CUDACC__
MATMUX_DEVICE u8* shared_memory() {
  extern __shared__ __align__(1024) u8 dynamic_shared[];
  return dynamic_shared;
}
#endif

}  // namespace matmux
