#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "matmux/device.hpp"
#include "matmux/problem.hpp"
#include "matmux/tuning.hpp"

namespace matmux {

/// How a config is laid over one problem. Only `store` changes the compiled kernel.
struct Schedule {
  std::int64_t blocks = 0;
  int threads = 0;
  int shared_bytes = 0;
  int box_n = 0;  ///< the columns of b in a tile, at most the tiling's n
  int stages = 0;
  int band_height = 1;           ///< see TileOrder
  std::int64_t split_depth = 0;  ///< of K, in each split but the last
  Store store = Store::rows;
  double step_us = 0;  ///< in which the memory can bring each running block a K step of b
};

/// Memory that each call borrows, in stream order: repacked a, repacked b, and then the planes of partial
/// sums.
struct Scratch {
  std::int64_t line_pitch = 0;  ///< of a repacked operand, in elements
  std::int64_t a_bytes = 0;
  std::int64_t b_bytes = 0;
  std::int64_t plane_bytes = 0;

  [[nodiscard]] std::int64_t bytes() const { return a_bytes + b_bytes + plane_bytes; }
};

struct Candidate {
  Config config;
  double estimated_us = 0;
  std::string_view refusal;  ///< why it cannot serve the problem; empty if it can
};

enum class PlanSource { table, heuristic, forced };

struct Plan {
  Config config;
  /// The problem as the family's kernel sees it: aligned if it is repacked, and with no epilogue if a reducer
  /// follows.
  Problem kernel_problem;
  Schedule schedule;
  Scratch scratch;
  PlanSource source = PlanSource::heuristic;
  double estimated_us = 0;
  /// Every config considered, the chosen one too: by estimate, with the refused ones last.
  std::vector<Candidate> candidates;
};

std::string_view name_of(PlanSource source);

/// Such as "cpu", "sm90" or "sm100".
std::string_view backend_of(Family family);

/// Every config that the planner may pick on a device.
std::vector<Config> catalogue(const Device& device);

/// Picks the problem's own config, else a table row's, else the cost model's best of the catalogue.
/// Pure: it needs no device and reads no file. `fused` lists the configs that were compiled with the call's
/// lambdas.
Plan plan(const Problem& problem, const Device& device, const TuningTable& table = TuningTable::built_in(),
          std::span<const Config> fused = {});

/// The splits that K's strips fall into under an upper bound: equal shares, so many that none is empty.
std::int64_t split_count(std::int64_t strips, std::int64_t most);

}  // namespace matmux
