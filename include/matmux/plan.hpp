#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "matmux/device.hpp"
#include "matmux/problem.hpp"
#include "matmux/tuning.hpp"

namespace matmux {

/// What a kernel that moves its operands by TMA needs to know beside its Schedule.
struct TmaSchedule {
  /// The lines of a and of b that a block has in a stage.
  int a_lines = 0, b_lines = 0;
  /// The lines of a and of b in one TMA box. Blocks that share an operand each load a box of it.
  int a_box = 0, b_box = 0;
  /// The box of one TMA store, along the rows and the columns of the matrix instruction.
  int store_rows = 0, store_cols = 0;
  int raster_group = 1;  ///< See TileOrder.
  double step_us = 0;    ///< The time in which the memory can bring each running block a K step of b.
};

/// How a config is laid over one problem. None of this changes the compiled kernel.
struct Schedule {
  std::int64_t blocks = 0;
  int threads = 0;
  int shared_bytes = 0;
  int box_n = 0;  ///< the columns of b in a tile, at most the tiling's n
  int stages = 0;
  std::int64_t split_depth = 0;  ///< of K, in each split but the last
  std::optional<TmaSchedule> tma{};
};

/// The workspace that each call borrows, in stream order. It holds the list of a grouped product's tiles,
/// a repacked a, a repacked b, and then the planes of partial sums.
struct Scratch {
  std::int64_t line_pitch = 0;  ///< of a repacked operand, in elements
  std::int64_t a_bytes = 0;
  std::int64_t b_bytes = 0;
  std::int64_t plane_bytes = 0;
  std::int64_t list_bytes = 0;

  [[nodiscard]] std::int64_t bytes() const { return a_bytes + b_bytes + plane_bytes + list_bytes; }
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
  KernelSpec spec;  ///< what that kernel is compiled for
  Schedule schedule;
  Scratch scratch;
  PlanSource source = PlanSource::heuristic;
  double estimated_us = 0;
  /// Every config considered, the chosen one too: by estimate, with the refused ones last.
  std::vector<Candidate> candidates;
};

std::string_view name_of(PlanSource source);

/// Every field, as the C++ expression that instantiates the kernel.
std::string describe(const KernelSpec& spec);

/// Such as "cpu", "sm90" or "sm100".
std::string_view backend_of(Family family);

/// Every config that the planner may pick on a device.
std::vector<Config> catalogue(const Device& device);

/// Picks the problem's own config, else a table row's, else the cost model's best of the catalogue.
/// Pure: it needs no device and reads no file. `fused` lists the configs that were compiled with the call's
/// lambdas.
Plan plan(const Problem& problem, const Device& device, const TuningTable& table = TuningTable::built_in(),
          std::span<const Config> fused = {});

/// Whether some kernel of the device's catalogue takes the problem.
bool can_serve(const Problem& problem, const Device& device);

/// How many splits so many K tiles fall into: at most `most`, all but the last of one size, and none empty.
std::int64_t split_count(std::int64_t k_tiles, std::int64_t most);

}  // namespace matmux
