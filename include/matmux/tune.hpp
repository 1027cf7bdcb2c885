// Measures which kernel is fastest for your own shapes. docs/tuning.md describes the method.
#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "matmux/moe.hpp"

namespace matmux {

struct TimedCandidate {
  Candidate candidate;
  double microseconds = 0;  ///< a call, back to back and with constant_b, as a layer makes it
};

/// What tune() found for one problem.
struct TuningResult {
  TuningRow row;                        ///< for ContextOptions::tuning_rows
  std::vector<TimedCandidate> timings;  ///< the winner first
  std::vector<std::string> faults;      ///< of the candidates that gave a wrong result, and were not timed
  double regret = 1;                    ///< the time of the cost model's own choice, over the fastest
  Problem problem{};                    ///< the product that the row is for
};

struct TuneOptions {
  /// A tuning table to make or add to. Each row is saved as soon as it is found.
  std::filesystem::path table{};
  /// How many of the cost model's best candidates are timed.
  std::size_t shortlist = 24;
  /// Called with each result, and its index among the results.
  std::function<void(std::size_t index, const TuningResult& result)> progress{};
  /// Called up to ten times a second, between two products or compilations. It may throw to stop the search.
  std::function<void()> interrupt{};
};

/// Finds each problem's fastest config on random, packed operands, and returns the results in the problems'
/// order. The problems may differ in any way, but have no hooks. The context itself is not changed: a new one
/// takes the rows, or the table. The callbacks run on the calling thread.
std::vector<TuningResult> tune(const Context& context, std::span<const Problem> problems,
                               const TuneOptions& options = {});

/// The same for routed layers, on even routing. Each gives two results, for its gate-up product and then its
/// down product. Their times are those of the whole layer.
std::vector<TuningResult> tune(const Context& context, std::span<const MoeProblem> layers,
                               const TuneOptions& options = {});

}  // namespace matmux
