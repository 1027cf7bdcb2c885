// The kernels in simt/ are written in CUDA's words. For AMD, this spells those words in clang's builtins, so
// that hipRTC and a clang without ROCm's headers compile the same text. They hide any that HIP declares.
#pragma once

#include "matmux/device/common/base.hpp"

#ifdef __HIP__
#ifndef __shared__
#define __shared__ __attribute__((shared))
#endif
#ifndef __align__
#define __align__(bytes) __attribute__((aligned(bytes)))
#endif

namespace matmux::simt {

using uint2 = u32 __attribute__((ext_vector_type(2)));
using uint4 = u32 __attribute__((ext_vector_type(4)));
using float2 = float __attribute__((ext_vector_type(2)));

MATMUX_DEVICE u32 thread_index() { return __builtin_amdgcn_workitem_id_x(); }
MATMUX_DEVICE u32 block_index() { return __builtin_amdgcn_workgroup_id_x(); }
MATMUX_DEVICE u32 block_size() { return __builtin_amdgcn_workgroup_size_x(); }
MATMUX_DEVICE u32 block_count() { return __builtin_amdgcn_grid_size_x() / block_size(); }

template <u32 (&kRead)()>
struct Coordinates {
  struct {
    MATMUX_DEVICE operator u32() const { return kRead(); }
  } x;
};

constexpr Coordinates<thread_index> threadIdx{};
constexpr Coordinates<block_index> blockIdx{};
constexpr Coordinates<block_size> blockDim{};
constexpr Coordinates<block_count> gridDim{};

MATMUX_DEVICE void __syncthreads() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

/// A wave's lanes never part.
MATMUX_DEVICE void __syncwarp() {}

// A warp is half of a wave.
template <class T>
MATMUX_DEVICE T __shfl_xor_sync(u32 /*all*/, T value, int apart) {
  const int byte_of_lane = (thread_index() % 64 ^ apart) * 4;
  return __builtin_bit_cast(T, __builtin_amdgcn_ds_bpermute(byte_of_lane, __builtin_bit_cast(int, value)));
}

MATMUX_DEVICE u32 __reduce_max_sync(u32 all, u32 value) {
  for (int apart = 16; apart > 0; apart /= 2) value = max(value, __shfl_xor_sync(all, value, apart));
  return value;
}

MATMUX_DEVICE void atomicMax(u32* at, u32 value) { __atomic_fetch_max(at, value, __ATOMIC_RELAXED); }
MATMUX_DEVICE void memcpy(void* to, const void* from, u64 bytes) { __builtin_memcpy(to, from, bytes); }
MATMUX_DEVICE float fabsf(float x) { return __builtin_fabsf(x); }
MATMUX_DEVICE float fmaxf(float x, float y) { return __builtin_fmaxf(x, y); }
MATMUX_DEVICE u32 __float_as_uint(float x) { return __builtin_bit_cast(u32, x); }
MATMUX_DEVICE float __uint_as_float(u32 x) { return __builtin_bit_cast(float, x); }

}  // namespace matmux::simt
#endif
