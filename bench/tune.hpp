#pragma once

#include <span>
#include <string>
#include <vector>

#include "bench/workload.hpp"

namespace matmux::bench {

struct Measurement {
  Candidate candidate;
  double us = 0;  ///< with constant_b, as a layer calls it
};

struct Search {
  std::vector<Measurement> measurements;  ///< the winner first
  std::vector<std::string> faults;        ///< of the candidates that gave a wrong result, and were not timed
  double regret = 1;                      ///< the time of the cost model's own choice, over the fastest
};

using TuningProgress = std::function<void(std::size_t index, const Search&, const TuningRow&)>;

/// Finds each problem's fastest config among the cost model's best `shortlist`, and records it in `table`,
/// unless that path is empty. The problems share their types, and a shape's come together, with M rising.
void tune(const Context& context, std::span<const Problem> problems, std::size_t shortlist,
          const std::filesystem::path& table, const TuningProgress& progress);

}  // namespace matmux::bench
