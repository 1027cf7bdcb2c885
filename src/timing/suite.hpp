// The shapes that `matmux bench` and `matmux tune` take by default, and how their times are summed up.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "matmux/device.hpp"

namespace matmux::timing {

struct Shape {
  std::int64_t n, k;
};

/// The qkv, o, gate-up and down projections of Llama 8B, then of one eighth of Llama 405B.
inline constexpr std::array<Shape, 8> kSuiteShapes{{{6144, 4096},
                                                    {4096, 4096},
                                                    {28672, 4096},
                                                    {4096, 14336},
                                                    {2304, 16384},
                                                    {16384, 2048},
                                                    {13312, 16384},
                                                    {16384, 6656}}};

inline constexpr std::array<std::int64_t, 13> kSuiteM{1,   16,  32,   64,   128,  200, 256,
                                                      512, 776, 1024, 2048, 4096, 8192};

/// The upper ends of the M ranges that `tune` writes rows for.
inline constexpr std::array<std::int64_t, 20> kTuningM{
    8, 16, 32, 64, 96, 128, 160, 200, 256, 320, 384, 512, 640, 776, 1024, 1536, 2048, 3072, 4096, 8192};

/// On the CPU only those up to 16, since the rest would take hours.
inline std::vector<std::int64_t> worth_timing(std::span<const std::int64_t> ms, const Device& device) {
  std::vector<std::int64_t> kept(ms.begin(), ms.end());
  if (device.platform == Platform::cpu) std::erase_if(kept, [](std::int64_t m) { return m > 16; });
  return kept;
}

inline constexpr std::array<std::string_view, 3> kRanges{"decode", "middle", "prefill"};

constexpr std::string_view range_of(std::int64_t m) { return kRanges[m <= 64 ? 0 : m < 1024 ? 1 : 2]; }

inline double geometric_mean(std::span<const double> ratios) {
  double log_sum = 0;
  for (const double ratio : ratios) log_sum += std::log(ratio);
  return std::exp(log_sum / double(ratios.size()));
}

}  // namespace matmux::timing
