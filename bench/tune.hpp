#pragma once

#include <string>
#include <vector>

#include "bench/workload.hpp"

namespace matmux::bench {

struct Measurement {
  Candidate candidate;
  double plain_us = 0;       ///< with PDL off
  double overlapped_us = 0;  ///< with the default PDL and constant_b

  /// A plan must not depend on how launches overlap, so one config has to be good at both.
  [[nodiscard]] double score_us() const { return (plain_us + overlapped_us) / 2; }
};

struct Search {
  std::vector<Measurement> measurements;  ///< the winner first
  std::vector<std::string> faults;        ///< of the candidates that gave a wrong result, and were not timed
};

/// Checks and times the cost model's best `shortlist` candidates.
Search search(const Workload& workload, std::size_t shortlist);

}  // namespace matmux::bench
