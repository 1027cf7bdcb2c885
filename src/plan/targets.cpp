#include <fmt/ranges.h>

#include <vector>

#include "matmux/device.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace matmux {

std::span<const Target> targets() {
  static const std::vector<Target> known = {
      {"cpu", {Platform::cpu, "CPU", 0, 8, 0}},
      {"a100", {Platform::cuda, "NVIDIA A100-SXM4-80GB", 80, 108, 2039}},
      {"h100", {Platform::cuda, "NVIDIA H100 80GB HBM3", 90, 132, 3352}},
      {"h200", {Platform::cuda, "NVIDIA H200", 90, 132, 4814}},
      {"b200", {Platform::cuda, "NVIDIA B200", 100, 148, 8000}},
      {"mi300x", {Platform::hip, "AMD Instinct MI300X", 942, 304, 5300}},
      {"mi355x", {Platform::hip, "AMD Instinct MI355X", 950, 256, 8000}},
      {"m5", {Platform::metal, "Apple M5", 5, 10, 153}},
  };
  return known;
}

const Device& target(std::string_view name) {
  std::vector<std::string_view> names;
  for (const Target& known : targets()) {
    if (equal_ignoring_case(known.name, name)) return known.device;
    names.push_back(known.name);
  }
  fail(ErrorKind::argument, "unknown target '{}': the targets are {}", name, fmt::join(names, ", "));
}

}  // namespace matmux
