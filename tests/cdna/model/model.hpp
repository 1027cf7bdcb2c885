// A CPU model of a CDNA GPU, which stands in for ROCm's two libraries. Its hipRTC compiles a kernel's source
// for the CPU, and its runtime runs each lane as a fibre. It shares no layout and no number format with the
// kernels.
#pragma once

#include "tests/cdna/model/wave.hpp"

namespace model {

constexpr int kLanes = 64;

/// One lane's registers.
struct Operands {
  const void* a;
  const void* b;
  void* sums;
  int a_extra;  ///< the sparse places, or the scale
  int b_scale;
};

/// What a matrix instruction does to a wave's registers.
void execute(const Instruction& instruction, const Operands* lanes);

/// Runs the blocks one after another. Thread-safe.
void run_grid(const Entry& entry, void* const* arguments, unsigned blocks, unsigned threads);

}  // namespace model
