#pragma once

#include "verify/random_experts.hpp"

namespace matmux::verify {

struct GroupCase {
  /// Under Grouping::offsets m counts all the rows, and otherwise those of one matrix.
  Case product;
  Grouping grouping = Grouping::batched;
  std::int64_t groups = 1;
  /// The offsets or the counts, which may be any numbers.
  std::vector<std::int64_t> sizes{};
  bool is_64_bit = false;
  /// The rows of a batch's matrices alternate in memory, as the heads of attention do.
  bool interleaves_rows = false;
};

/// As Trial, for a batch or for groups. Rows that belong to no group hold NaN in a, and must stay as they are
/// in c.
class GroupTrial {
 public:
  GroupTrial(const Context& context, const GroupCase& spec);

  [[nodiscard]] Problem problem(const Options& options = {}) const;
  std::optional<std::string> run(const Options& options = {});

 private:
  [[nodiscard]] std::int64_t matrices() const {
    return spec_.grouping == Grouping::offsets ? 1 : spec_.groups;
  }
  [[nodiscard]] View batch_of(const MirroredMatrix& rows) const;
  [[nodiscard]] Options complete(Options options) const;
  void assign_groups();
  [[nodiscard]] std::optional<std::string> judge_row(std::int64_t row, const Tolerance& tolerance);

  Context context_;
  GroupCase spec_;
  std::mt19937 random_;
  RandomExperts b_;
  MirroredIndices sizes_;
  MirroredMatrix a_, c_;  ///< with the rows of all the matrices
  std::optional<MirroredMatrix> scale_a_, residual_;
  std::vector<std::int64_t> group_of_row_;  ///< -1 for none
};

}  // namespace matmux::verify
