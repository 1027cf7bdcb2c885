#pragma once

#include <optional>

#include "matmux/config.hpp"
#include "matmux/view.hpp"

namespace matmux {

/// A cudaStream_t or CUstream. Null is the legacy default stream. The CPU has no streams.
using Stream = void*;

/// A plain number, or one FP32 value in the device's memory that is read each time the kernel runs.
struct Scale {
  // NOLINTBEGIN(google-explicit-constructor): `.scale_a = 0.5` is the interface.
  Scale(double value = 1) : number(static_cast<float>(value)) {}
  Scale(const ConstView& stored) : tensor(stored) {}
  Scale(const View& stored) : tensor(stored) {}
  // NOLINTEND(google-explicit-constructor)

  float number = 1;
  std::optional<ConstView> tensor;
};

/// Programmatic dependent launch: how far a call may overlap its neighbours in the stream.
enum class Pdl {
  automatic,     ///< the faster of `on` and `at_beginning`
  off,           ///< a plain launch
  on,            ///< wait for the previous kernel; release the next as the main loop ends
  at_beginning,  ///< wait, then release at once
  no_wait,       ///< the caller promises independence from the previous kernel
};

struct Options {
  Scale scale_a{};
  Scale scale_b{};
  /// An upper bound on the number of pieces that K is cut into.
  std::optional<int> split_k{};
  Pdl pdl = Pdl::automatic;
  /// A promise that b and scale_b have not been written since the last synchronisation, so that their loads
  /// may start before the previous kernel ends.
  bool constant_b = false;
  /// Bypasses the planner. A config that cannot serve the problem is an error.
  std::optional<Config> config{};
  Stream stream = nullptr;
};

}  // namespace matmux
