#include "matmux/tuning.hpp"

#include "plan/groups.hpp"
#include "plan/spec_text.hpp"
#include "support/embedded.hpp"
#include "support/text.hpp"

namespace matmux {
namespace {

/// The type that runs the same instructions at the same rate.
DType twin_of(DType type) {
  switch (type) {
    case DType::e5m2: return DType::e4m3;
    case DType::f16: return DType::bf16;
    default: return type;
  }
}

}  // namespace

std::string TuningRow::kind_of(const Problem& problem) {
  const std::string kind = tuning_kind(problem.mainloop());
  return problem.grouping == Grouping::none ? kind : kind + "-e" + std::to_string(problem.groups);
}

bool TuningRow::covers(const Problem& p, const Device& on) const {
  if (n != p.n || k != p.k || tuned_m(p) < m_min || m_max < tuned_m(p) ||
      !equal_ignoring_case(device, on.name))
    return false;
  Problem twin = p;
  twin.a.type = twin_of(p.a.type);
  twin.b.type = twin_of(p.b.type);
  return equal_ignoring_case(dtype, kind_of(p)) || equal_ignoring_case(dtype, kind_of(twin));
}

const TuningTable& TuningTable::built_in() {
  static const TuningTable table = [] {
    TuningTable all;
    for (const EmbeddedFile& file : embedded_tuning_tables()) {
      const TuningTable part = parse(file.text, file.name);
      all.rows.append_range(part.rows);
    }
    return all;
  }();
  return table;
}

}  // namespace matmux
