#pragma once

#include <functional>
#include <string>
#include <vector>

#include "matmux/matmux.hpp"

namespace matmux::verify {

struct Verdict {
  Config config;
  int calls = 0;
  std::vector<std::string> faults;
};

/// Forces each config on ragged shapes: exactly on small integers, and within rounding on random data. Each
/// further type, layout, scale and step is forced on a spread of them. `small` leaves out the shapes that
/// fill a GPU.
std::vector<Verdict> selftest(const Context& context, const std::vector<Config>& configs, bool small,
                              const std::function<void(std::size_t, std::size_t)>& progress = {});

}  // namespace matmux::verify
