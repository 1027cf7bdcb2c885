// For a compiler that is a program, and not a library.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace matmux::jit {

/// The first of `names` that is an executable file. One without a slash is looked for in $PATH.
std::optional<std::string> find_program(const std::vector<std::string>& names);

struct CommandResult {
  std::optional<std::string> binary;  ///< absent if the command failed
  std::string log;
};

/// Runs `command -I DIRECTORY FILE -o OUTPUT` without a shell, on `text` and the embedded kernel sources in a
/// private directory.
CommandResult run_compiler(std::vector<std::string> command, std::string_view text);

}  // namespace matmux::jit
