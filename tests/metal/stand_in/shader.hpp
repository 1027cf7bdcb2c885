// Metal source, compiled as C++ and run on CPU threads.
#pragma once

#include <cstddef>
#include <string>

#include "tests/metal/stand_in/lane.hpp"

namespace stand_in {

struct Shader {
  std::string entry;
  void (*kernel)(const Lane&) = nullptr;  ///< null if it did not compile
  std::string log;
};

/// Under whichever sanitizer the process has. The source has one kernel.
const Shader& compile(const std::string& source);

struct Grid {
  unsigned long width, height, depth;
};

/// Each thread of a threadgroup is a CPU thread. The threadgroups follow one another, the last first.
void run(const Shader& shader, void* bytes, Grid groups, unsigned long threads,
         std::size_t threadgroup_bytes);

}  // namespace stand_in
