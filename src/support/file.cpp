#include "support/file.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <optional>
#include <random>
#include <system_error>

#include "support/fail.hpp"
#include "support/temporary.hpp"

namespace matmux {
namespace {

namespace fs = std::filesystem;

/// Linux shortens a longer read or write, but macOS refuses one of 2 GiB.
constexpr std::size_t kMostAtOnce = std::size_t{1} << 30;

[[noreturn]] void fail_with_errno(std::string_view action, const fs::path& path) {
  const std::string cause = std::generic_category().message(errno);
  fail(ErrorKind::file, "cannot {} {}: {}", action, path.string(), cause);
}

bool write_all(int descriptor, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor, bytes.data(), std::min(bytes.size(), kMostAtOnce));
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) bytes.remove_prefix(static_cast<std::size_t>(written));
  }
  return true;
}

/// A document keeps its links and permissions, as it would if written in place.
fs::path follow_links(const fs::path& path) {
  std::error_code error;
  const fs::path resolved = fs::weakly_canonical(path, error);
  return error ? path : resolved;
}

}  // namespace

Descriptor::~Descriptor() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

// O_NONBLOCK: opening a pipe that has no writer would hang.
InputFile::InputFile(const fs::path& path)
    : name_(path.string()), descriptor_(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_.get() < 0 || ::fstat(descriptor_.get(), &status_) != 0) fail_with_errno("read", path);
  if (!S_ISREG(status_.st_mode)) fail(ErrorKind::file, "cannot read {}: it is not a regular file", name_);
}

bool InputFile::writable_by_others() const {
  return (status_.st_uid != ::geteuid() && status_.st_uid != 0) ||
         (status_.st_mode & (S_IWGRP | S_IWOTH)) != 0;
}

std::string InputFile::read(std::uint64_t offset, std::uint64_t bytes, std::string_view what) const {
  if (offset > size() || bytes > size() - offset) {
    fail(ErrorKind::file, "{} is truncated: {} needs {} bytes from offset {}, but the file has {} in all",
         name_, what, bytes, offset, size());
  }
  std::string contents(bytes, '\0');
  for (std::uint64_t done = 0; done < bytes;) {
    const std::size_t wanted = std::min<std::size_t>(bytes - done, kMostAtOnce);
    const ssize_t got =
        ::pread(descriptor_.get(), &contents[done], wanted, static_cast<off_t>(offset + done));
    if (got == 0) fail(ErrorKind::file, "{} was truncated while it was being read", name_);
    if (got < 0 && errno != EINTR) fail_with_errno("read", name_);
    if (got > 0) done += static_cast<std::uint64_t>(got);
  }
  return contents;
}

void write_atomically(const fs::path& path, std::initializer_list<std::string_view> parts, Keep keep) {
  const bool is_document = keep == Keep::as_document;
  const fs::path target = is_document ? follow_links(path) : path;
  struct stat old{};
  const bool replaces = is_document && ::stat(target.c_str(), &old) == 0;
  if (replaces && !S_ISREG(old.st_mode)) {
    fail(ErrorKind::file, "cannot write {}: it is not a regular file", path.string());
  }
  if (replaces && ::access(target.c_str(), W_OK) != 0) fail_with_errno("write", path);

  std::optional<Descriptor> file;
  const TemporaryPath draft([&] {
    std::random_device entropy;
    fs::path name = target.parent_path() / fmt::format(".matmux-{:08x}{:08x}.tmp", entropy(), entropy());
    file.emplace(::open(name.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, is_document ? 0666 : 0600));
    if (file->get() < 0) fail_with_errno("write", path);
    return name;
  });

  bool sound = !replaces || ::fchmod(file->get(), old.st_mode & 0777) == 0;
  for (const std::string_view part : parts) sound = sound && write_all(file->get(), part);
  sound = sound && (!is_document || ::fsync(file->get()) == 0) &&
          ::rename(draft.path().c_str(), target.c_str()) == 0;
  if (!sound) fail_with_errno("write", path);
}

DirectoryLock::DirectoryLock(const fs::path& path)
    : directory_(::open(fs::absolute(follow_links(path)).parent_path().c_str(), O_RDONLY | O_CLOEXEC)) {
  if (directory_.get() < 0) fail_with_errno("write", path);
  // Some network file systems have no locks. Writing unlocked there beats not writing.
  ::flock(directory_.get(), LOCK_EX);
}

// Closing would not be enough: a child that was forked meanwhile has the descriptor too, and so the lock.
DirectoryLock::~DirectoryLock() { ::flock(directory_.get(), LOCK_UN); }

}  // namespace matmux
