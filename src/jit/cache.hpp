#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "jit/compiler.hpp"

namespace matmux::jit {

/// Compiled kernels on disk, one file each. Any number of threads and processes may share a directory.
class Cache {
 public:
  enum class Saving { if_possible, required };

  /// With an empty path, nothing is kept.
  Cache(std::filesystem::path directory, Saving saving) : directory_(std::move(directory)), saving_(saving) {}

  /// MATMUX_CACHE_DIR, else matmux/ in the user's cache directory; empty if there is no home.
  static std::filesystem::path default_directory();

  [[nodiscard]] const std::filesystem::path& directory() const { return directory_; }

  /// The entry that the compiler of that identity made, if it is intact and only this user or root could have
  /// written it.
  [[nodiscard]] std::optional<Compiled> find(const Source& source, std::string_view compiler) const;

  /// Compiles unless there is such an entry.
  [[nodiscard]] Compiled get(const Source& source, const Compiler& compiler) const;

 private:
  std::filesystem::path directory_;
  Saving saving_;
};

}  // namespace matmux::jit
