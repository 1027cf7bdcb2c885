#pragma once

#include "matmux/device/common/epilogue.hpp"
#include "matmux/device/common/strided.hpp"

namespace matmux::sm80 {

constexpr int kGeneralThreads = 256;

struct GeneralParams {
  Strided<const void> a;  ///< (M,K)
  Strided<const void> b;  ///< (N,K)
  Strided<void> c;
  EpilogueParams epilogue;
  i64 m, n, k;
};

}  // namespace matmux::sm80
