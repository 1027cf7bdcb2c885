#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "matmux/device.hpp"
#include "matmux/problem.hpp"
#include "matmux/tuning.hpp"

namespace matmux {

/// How a config is laid over one problem. Only `stages_output` changes the compiled kernel.
struct Schedule {
  std::int64_t blocks = 0;
  int threads = 0;
  int shared_bytes = 0;
  int box_n = 0;  ///< the columns of c in a tile, at most the tiling's n
  int stages = 0;
  int band_height = 1;         ///< see TileOrder
  bool stages_output = false;  ///< c is written by TMA, from shared memory
};

struct Candidate {
  Config config;
  double estimated_us = 0;
  std::string_view refusal;  ///< why it cannot serve the problem; empty if it can
};

enum class PlanSource { table, heuristic, forced };

struct Plan {
  Config config;
  Schedule schedule;
  PlanSource source = PlanSource::heuristic;
  double estimated_us = 0;
  /// Every config considered, the chosen one too: by estimate, with the refused ones last.
  std::vector<Candidate> candidates;
};

std::string_view name_of(PlanSource source);

/// "cpu", "sm80" or "sm90".
std::string_view backend_of(Family family);

/// Every config that the planner may pick on a device.
std::vector<Config> catalogue(const Device& device);

/// Picks the problem's own config, else a table row's, else the cost model's best of the catalogue.
/// Pure: it needs no device and reads no file.
Plan plan(const Problem& problem, const Device& device, const TuningTable& table = TuningTable::built_in());

}  // namespace matmux
