#pragma once

#include <string>
#include <vector>

#include "support/fail.hpp"

namespace matmux::jit {

/// One kernel's translation unit. It may include the embedded kernel sources.
struct Source {
  std::string entry;  ///< the kernel's symbol
  std::string text;
  std::vector<std::string> flags;  ///< the target among them
  bool has_users_text = false;
  bool uses_dynamic_shared_memory = false;
};

struct Compiled {
  std::string binary;
  std::string slowdown;  ///< what the compiler said, if it spilled registers or the like
};

class Compiler {
 public:
  virtual ~Compiler() = default;

  /// The compiler's name and version, which are part of the cache key.
  [[nodiscard]] virtual std::string identity() const = 0;

  /// Thread-safe.
  [[nodiscard]] virtual Compiled compile(const Source& source) const = 0;

 protected:
  [[noreturn]] void fail_to_compile(const Source& source, std::string_view log) const {
    fail(source.has_users_text ? ErrorKind::argument : ErrorKind::device, "{} could not compile {}:\n{}",
         identity(), source.entry, log.substr(0, log.find('\0')));
  }
};

}  // namespace matmux::jit
