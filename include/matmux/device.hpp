#pragma once

#include <span>
#include <string>
#include <string_view>

namespace matmux {

enum class Platform { cpu, cuda, hip, metal };

/// All that the planner knows of a chip.
struct Device {
  Platform platform = Platform::cpu;
  std::string name;            ///< as the driver gives it; tuning rows are matched against it
  int architecture = 0;        ///< on CUDA, the compute capability times ten
  int units = 1;               ///< multiprocessors, or cores
  double memory_gb_per_s = 0;  ///< the data sheet's bandwidth; 0 where unknown

  bool operator==(const Device&) const = default;
};

/// A chip that can be planned and compiled for in its absence.
struct Target {
  std::string_view name;
  Device device;
};

std::span<const Target> targets();

/// By a name in targets(), such as "h100".
const Device& target(std::string_view name);

}  // namespace matmux
