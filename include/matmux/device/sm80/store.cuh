// Rounding and storing results from registers, on any card from sm_80 on.
#pragma once

#include "matmux/device/common/numeric.hpp"

namespace matmux::sm80 {

/// Two values rounded to a 16-bit type, the first in the low half.
template <class Out>
MATMUX_DEVICE u32 pack(float first, float second) {
  static_assert(sizeof(Out) == 2);
  u32 pair;
  if constexpr (Out::exponent_bits == Bf16::exponent_bits) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

template <class Out>
MATMUX_DEVICE void store(Out* to, float value) {
  if constexpr (sizeof(Out) == 4) {
    *to = value;
  } else {
    to->bits = static_cast<u16>(pack<Out>(value, 0));
  }
}

/// One predicated instruction for four neighbours; `to` is aligned to all four. Left to itself, the compiler
/// branches around each such store, and the conversions of one no longer overlap those of the next.
template <class Out>
MATMUX_DEVICE void store_if(bool wanted, Out* to, float4 v) {
  if constexpr (sizeof(Out) == 4) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.f32 [%1], {%2, %3, %4, %5}; }" ::"r"(
                     u32{wanted}),
                 "l"(to), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w)
                 : "memory");
  } else {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.u32 [%1], {%2, %3}; }" ::"r"(u32{wanted}),
        "l"(to), "r"(pack<Out>(v.x, v.y)), "r"(pack<Out>(v.z, v.w))
        : "memory");
  }
}

}  // namespace matmux::sm80
