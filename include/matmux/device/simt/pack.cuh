// Runs a pass of packing or unpacking, with a thread for each item.
#pragma once

#include "matmux/device/common/pack_passes.hpp"
#include "matmux/device/simt/params.hpp"

namespace matmux::simt {

template <PackPass kPass>
struct Pack {
  using Params = PackParams;
  static constexpr int threads = kThreads;
  static constexpr int blocks_per_sm = 1;

  template <class Hooks>
  static MATMUX_DEVICE void run(const Params& p, const Hooks& /*none*/) {
    const i64 items = p.items_per_matrix(kPass);
    for (i64 i = i64{blockIdx.x} * threads + threadIdx.x; i < p.matrices * items;
         i += i64{gridDim.x} * threads)
      Packer(p, i / items).run<kPass>(i % items);
  }
};

}  // namespace matmux::simt
