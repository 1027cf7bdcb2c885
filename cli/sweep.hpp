#pragma once

#include <algorithm>
#include <span>

#include "bench/suite.hpp"
#include "cli/commands.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace matmux::cli {

/// The sweep's problems, shape by shape, with M rising. What it leaves open is the suite's shapes and
/// `default_ms`: on the CPU only those up to 16, since the rest would take hours.
inline std::vector<Problem> problems_of(const Sweep& sweep, std::span<const std::int64_t> default_ms,
                                        const Choice& choice, const Device& device) {
  if (!sweep.mnk.empty()) return {choice.problem(sweep.mnk[0], sweep.mnk[1], sweep.mnk[2])};

  std::vector<std::int64_t> ms = sweep.ms;
  if (ms.empty()) {
    ms.assign(default_ms.begin(), default_ms.end());
    if (device.platform == Platform::cpu) std::erase_if(ms, [](std::int64_t m) { return m > 16; });
  }
  std::sort(ms.begin(), ms.end());
  ms.erase(std::unique(ms.begin(), ms.end()), ms.end());

  std::vector<bench::Shape> shapes;
  for (const std::string& text : sweep.shapes) {
    const std::string lower = lowercase(text);
    const auto parts = split(lower, 'x');
    const auto n = parse_number<std::int64_t>(trim(parts.front()));
    const auto k = parse_number<std::int64_t>(trim(parts.back()));
    if (parts.size() != 2 || !n || !k)
      fail(ErrorKind::argument, "--shape must be NxK, such as 4096x14336, but it is '{}'", text);
    shapes.push_back({*n, *k});
  }
  if (shapes.empty()) shapes.assign(bench::kSuiteShapes.begin(), bench::kSuiteShapes.end());

  std::vector<Problem> problems;
  for (const bench::Shape& shape : shapes) {
    for (const std::int64_t m : ms) problems.push_back(choice.problem(m, shape.n, shape.k));
  }
  return problems;
}

}  // namespace matmux::cli
