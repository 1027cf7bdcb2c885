#pragma once

#include <filesystem>
#include <functional>

namespace matmux {

/// A file or directory that is removed, if it is still there, at the end of a scope or by remove_all().
class TemporaryPath {
 public:
  /// `create` makes it and returns its path, or throws.
  explicit TemporaryPath(const std::function<std::filesystem::path()>& create);
  TemporaryPath(const TemporaryPath&) = delete;
  TemporaryPath& operator=(const TemporaryPath&) = delete;
  ~TemporaryPath();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  /// For a program that a signal is about to end. Any thread that makes or drops one afterwards blocks.
  static void remove_all();

 private:
  std::filesystem::path path_;
};

}  // namespace matmux
