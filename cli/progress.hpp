#pragma once

#include <fmt/format.h>
#include <unistd.h>

#include <cstdio>
#include <string_view>

namespace matmux::cli {

/// A counter on standard error: redrawn in place on a terminal, and at each tenth in a log.
inline void show_progress(std::string_view activity, std::size_t done, std::size_t total) {
  if (::isatty(STDERR_FILENO) != 0) {
    fmt::print(stderr, "\r{} {}/{}{}", activity, done, total, done == total ? "\n" : "");
  } else if (done * 10 / total != (done - 1) * 10 / total) {
    fmt::print(stderr, "{} {}/{}\n", activity, done, total);
  }
}

}  // namespace matmux::cli
