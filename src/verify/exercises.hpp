// The cases of the self-test.
#pragma once

#include <vector>

#include "verify/trial.hpp"

namespace matmux::verify {

struct Exercise {
  Case spec;
  bool is_for_every_config = false;  ///< otherwise for a spread of them, since each means another kernel
  int planes = 0;
  bool repack = false;
  /// One of moe()'s groupings stands for a whole layer, in which the config is forced on that product. `spec`
  /// is then the layer's first product.
  Grouping grouping = Grouping::none;
};

/// `small` leaves out the shapes that fill a GPU.
std::vector<Exercise> exercises(bool small);

}  // namespace matmux::verify
