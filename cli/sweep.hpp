#pragma once

#include <span>

#include "cli/commands.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"
#include "timing/suite.hpp"

namespace matmux::cli {

/// What the sweep leaves open is the suite's shapes and `default_ms`.
inline std::vector<Problem> problems_of(const Sweep& sweep, std::span<const std::int64_t> default_ms,
                                        const ProblemForm& form, const Device& device) {
  if (!sweep.mnk.empty()) return {form.problem(sweep.mnk[0], sweep.mnk[1], sweep.mnk[2])};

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
  return form.problems(shapes, sweep.ms.empty() ? timing::worth_timing(default_ms, device) : sweep.ms);
}

}  // namespace matmux::cli
