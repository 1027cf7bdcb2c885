// Finds the kernels that a model needs by watching its calls.
#pragma once

#include <vector>

#include "matmux/context.hpp"
#include "matmux/moe.hpp"

namespace matmux {

/// While one lives, its thread's calls of matmul() and moe() are checked and noted, but not run: they write
/// nothing. That includes the product in linear().
class Rehearsal {
 public:
  Rehearsal();
  Rehearsal(const Rehearsal&) = delete;
  Rehearsal& operator=(const Rehearsal&) = delete;
  ~Rehearsal();

  /// Compiles and loads, in parallel, the kernels of the calls so far. One on `sample_rows` rows or tokens
  /// stands for the same call on every number from 2 to `most_rows`, and on larger powers of two. A single
  /// row may need other kernels, so it must be rehearsed by itself. Returns how many different calls there
  /// were.
  std::size_t prepare(const Context& context, std::int64_t sample_rows, std::int64_t most_rows = 16384,
                      const Progress& progress = {}) const;

  /// The library calls these. They return whether this thread is rehearsing.
  static bool note(const Problem& problem);
  static bool note(const MoeProblem& problem);

 private:
  Rehearsal* outer_;
  std::vector<Problem> products_;
  std::vector<MoeProblem> layers_;
};

}  // namespace matmux
