#pragma once

#include <span>

#include "cli/commands.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"
#include "timing/suite.hpp"

namespace matmux::cli {

/// What the sweep leaves open is the suite's shapes and `default_ms`.
inline std::vector<tools::Size> sizes_of(const Sweep& sweep, const std::vector<std::int64_t>& default_ms,
                                         const ProblemForm& form) {
  if (!sweep.mnk.empty()) return {{sweep.mnk[0], sweep.mnk[1], sweep.mnk[2]}};
  if (sweep.shapes.empty() && (form.is_layer() || form.batch || form.offsets || form.counts))
    fail(ErrorKind::argument, "batches, groups and experts have no default shapes; give M N K, or --shape");

  std::vector<timing::Shape> shapes;
  for (const std::string& text : sweep.shapes) {
    const std::string lower = lowercase(text);
    const auto parts = split(lower, 'x');
    const auto n = parse_number<std::int64_t>(trim(parts.front()));
    const auto k = parse_number<std::int64_t>(trim(parts.back()));
    if (parts.size() != 2 || !n || !k)
      fail(ErrorKind::argument, "--shape must be NxK, such as 4096x14336, but it is '{}'", text);
    shapes.push_back({*n, *k});
  }
  if (shapes.empty()) shapes.assign(timing::kSuiteShapes.begin(), timing::kSuiteShapes.end());
  return tools::sizes_of(shapes, sweep.ms.empty() ? default_ms : sweep.ms);
}

}  // namespace matmux::cli
