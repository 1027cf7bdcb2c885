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

struct Scope {
  bool small = false;  ///< It leaves out the shapes that fill a GPU.
  /// Only weights of this format, or else of this type under 16-bit activations. A config that takes no such
  /// weights then gets no verdict.
  std::optional<Operand> weights{};
};

/// Forces each config on ragged shapes: exactly on small integers, and within rounding on random data. Each
/// further type, layout, scale, epilogue and grouping is forced on a spread of them, and so is the routed
/// layer.
std::vector<Verdict> selftest(const Context& context, const std::vector<Config>& configs, const Scope& scope,
                              const std::function<void(std::size_t, std::size_t)>& progress = {});

}  // namespace matmux::verify
