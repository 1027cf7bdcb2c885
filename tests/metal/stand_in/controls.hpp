// How a test sets up the stand-in for Metal, and looks into it.
#pragma once

#include <cstddef>
#include <string>

namespace stand_in {

struct Machine {
  std::string gpu = "Apple M5";  ///< empty for none
  unsigned long gpu_family = 1010;
  unsigned long most_threads = 1024;
  bool truncates_fp32 = false;  ///< even where relaxed precision was not asked for
  std::string nil_selector{};   ///< it gives nil and, where it takes one, an error
  std::string gpu_fault{};      ///< command buffers end with this error
};

struct Controls {
  Machine machine;
  /// Runs all that was committed, and counts the objects that have not been released.
  std::size_t (*live_objects)();
};

/// Not thread-safe: for when no call is under way.
extern "C" Controls& metal_stand_in();

}  // namespace stand_in
