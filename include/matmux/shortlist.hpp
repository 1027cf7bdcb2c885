#pragma once

#include <cstddef>
#include <initializer_list>

#include "matmux/config.hpp"
#include "matmux/device/common/kernel_spec.hpp"

namespace matmux::detail {

struct Shortlist {
  struct Item {
    Config config;
    Store store = Store::rows;
    bool is_linear = false;  ///< compiled for LinearOps, and otherwise for DynamicOps
  };

  Item items[32] = {};
  std::size_t count = 0;

  constexpr void add(Family family, const Tiling& tiling, Store store, bool is_linear = true) {
    items[count++] = Item{Config{family, tiling}, store, is_linear};
  }
};

/// The kernels that a call with lambdas compiles. Each costs about half a second, so these are the few that
/// together come closest to the whole catalogue in the logs of `matmux tune`.
constexpr Shortlist shortlist(DType input, DType output, bool has_sink) {
  Shortlist list;
  if (input == DType::f32) return list;
  const Tiling decode{.m = 64, .n = 64, .k = 256, .swap = true, .split_k = 2};
  const Tiling skinny[] = {
      {.m = 32, .n = 64, .k = 512, .swap = true},
      {.m = 32, .n = 64, .k = 512, .swap = true, .split_k = 3},
      {.m = 32, .n = 128, .k = 256, .swap = true},
      decode,
      {.m = 64, .n = 128, .k = 256, .swap = true},
      {.m = 128, .n = 80, .k = 128, .split_k = 4},
      {.m = 128, .n = 160, .k = 128, .cluster_m = 2, .split_k = 4},
  };
  const Tiling prefill{.m = 256, .n = 128, .k = 128, .stages = 4, .cluster_n = 2};
  const Tiling persistent[] = {
      {.m = 64, .n = 48, .k = 256, .stages = 7},
      {.m = 64, .n = 64, .k = 256, .stages = 6},
      {.m = 128, .n = 64, .k = 256, .stages = 4},
      {.m = 128, .n = 96, .k = 128, .stages = 7},
      {.m = 128, .n = 128, .k = 128, .stages = 6},
      {.m = 128, .n = 144, .k = 128, .stages = 6},
      {.m = 128, .n = 208, .k = 128, .stages = 4, .cluster_m = 2},
      {.m = 208, .n = 128, .k = 128, .swap = true, .stages = 4, .cluster_n = 2},
      prefill,
  };
  const Store store = has_sink || size_of(output) == 2 ? Store::staged : Store::rows;
  for (const Tiling& tiling : skinny) list.add(Family::sm90_skinny, tiling, Store::rows);
  for (const Tiling& tiling : persistent) list.add(Family::sm90_persistent, tiling, store);
  // For activations, residuals, out_scale and unaligned outputs.
  list.add(Family::sm90_skinny, decode, Store::rows, false);
  list.add(Family::sm90_persistent, prefill, Store::rows, false);

  // Blackwell's are a spread over M, since it has no logs.
  const Tiling swapped{.m = 64, .n = 128, .k = 256, .swap = true};
  const Tiling paired{.m = 128, .n = 256, .k = 128, .cluster_m = 2};
  for (const Tiling& tiling : {Tiling{.m = 16, .n = 128, .k = 512, .swap = true}, swapped})
    list.add(Family::sm100_persistent, tiling, Store::rows);
  for (const Tiling& tiling :
       {Tiling{.m = 128, .n = 64, .k = 256}, Tiling{.m = 128, .n = 128, .k = 128, .cluster_m = 2}, paired})
    list.add(Family::sm100_persistent, tiling, has_sink ? Store::rows : store);
  for (const Tiling& tiling : {swapped, paired})
    list.add(Family::sm100_persistent, tiling, Store::rows, false);
  return list;
}

}  // namespace matmux::detail
