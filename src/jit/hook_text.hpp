#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>

#include "matmux/problem.hpp"

namespace matmux {

/// Defines users_map and users_sink, which take (row, col, v, buffers...). The user's text stands on lines of
/// its own, under its option's name, so that the compiler's messages point at it.
inline std::string users_functions(const HookForms& hooks, std::string_view specifier,
                                   std::string (*buffer_type)(DType)) {
  std::string parameters = "const i64 row, const i64 col, const float v";
  for (const auto& [name, type] : hooks.buffers)
    parameters += fmt::format(", const {} {}", buffer_type(type), name);
  return fmt::format(R"({0} float users_map({1}) {{ return (
#line 1 "epilogue"
{2}
); }}
{0} void users_sink({1}) {{
#line 1 "sink"
{3}
; }}
#line 1 "matmux")",
                     specifier, parameters, hooks.has_map ? hooks.map : "v", hooks.sink);
}

}  // namespace matmux
