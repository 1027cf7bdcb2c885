#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <string>
#include <string_view>

namespace matmux {

/// Owns a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int descriptor) : descriptor_(descriptor) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  [[nodiscard]] int get() const { return descriptor_; }

 private:
  int descriptor_;
};

/// A regular file, open for reading.
class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] std::uint64_t size() const { return static_cast<std::uint64_t>(status_.st_size); }

  /// Whether anyone but this user and root could have written it.
  [[nodiscard]] bool writable_by_others() const;

  /// Checks the range before it allocates. `what` names the range in the error.
  [[nodiscard]] std::string read(std::uint64_t offset, std::uint64_t bytes, std::string_view what) const;

 private:
  std::string name_;
  Descriptor descriptor_;
  struct stat status_{};
};

enum class Keep {
  as_cache,     ///< private to the user, and not flushed: readers check what they find
  as_document,  ///< with the usual permissions, and on disk before it replaces the old file
};

/// Replaces a file in one step: a reader, or a crash, finds the old contents or the new.
void write_atomically(const std::filesystem::path& path, std::initializer_list<std::string_view> parts,
                      Keep keep);

/// Keeps other DirectoryLocks, in any process, off the directory that holds `path`.
class DirectoryLock {
 public:
  explicit DirectoryLock(const std::filesystem::path& path);
  DirectoryLock(const DirectoryLock&) = delete;
  DirectoryLock& operator=(const DirectoryLock&) = delete;
  ~DirectoryLock();

 private:
  Descriptor directory_;
};

}  // namespace matmux
