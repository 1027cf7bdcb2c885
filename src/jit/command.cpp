#include "jit/command.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <filesystem>

#include "support/embedded.hpp"
#include "support/fail.hpp"
#include "support/file.hpp"
#include "support/temporary.hpp"
#include "support/text.hpp"

extern char** environ;  // NOLINT(readability-redundant-declaration): only glibc declares it

namespace matmux::jit {
namespace {

namespace fs = std::filesystem;

fs::path make_private_directory() {
  std::error_code error;
  std::string name = fs::temp_directory_path(error) / "matmux-XXXXXX";
  if (error || ::mkdtemp(name.data()) == nullptr) {
    fail(ErrorKind::file, "cannot make a temporary directory to compile in: {}",
         (error ? error : std::error_code(errno, std::generic_category())).message());
  }
  return name;
}

class PrivateDirectory : public TemporaryPath {
 public:
  PrivateDirectory() : TemporaryPath(make_private_directory) {}

  void write(const fs::path& name, std::string_view text) const {
    std::error_code ignored;  // a directory that could not be made fails the write, which says why
    fs::create_directories((path() / name).parent_path(), ignored);
    write_atomically(path() / name, {text}, Keep::as_cache);
  }

  [[nodiscard]] std::string read(const fs::path& name) const {
    const InputFile file(path() / name);
    return file.read(0, file.size(), "the compiler's output");
  }
};

void run_to_end(std::vector<std::string>& command, const fs::path& log) {
  std::vector<char*> words(command.size() + 1);
  std::transform(command.begin(), command.end(), words.begin(),
                 [](std::string& word) { return word.data(); });
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(), O_WRONLY | O_CREAT, 0600);
  // This thread may have signals blocked, but Ctrl-C must reach the compiler.
  posix_spawnattr_t attributes;
  sigset_t none;
  sigemptyset(&none);
  ::posix_spawnattr_init(&attributes);
  ::posix_spawnattr_setsigmask(&attributes, &none);
  ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
  pid_t child = 0;
  const int error = ::posix_spawn(&child, words[0], &actions, &attributes, words.data(), environ);
  ::posix_spawnattr_destroy(&attributes);
  ::posix_spawn_file_actions_destroy(&actions);
  if (error != 0)
    fail(ErrorKind::device, "cannot run {}: {}", command[0], std::generic_category().message(error));
  while (::waitpid(child, nullptr, 0) < 0 && errno == EINTR) {
  }
}

}  // namespace

std::optional<std::string> find_program(const std::vector<std::string>& names) {
  const std::string search_path = environment("PATH");
  for (const std::string& name : names) {
    const bool is_path = name.contains('/');
    for (const std::string_view directory : split(search_path, ':')) {
      const fs::path file = is_path ? fs::path(name) : fs::path(directory) / name;
      if ((is_path || file.is_absolute()) && ::access(file.c_str(), X_OK) == 0) return file.string();
    }
  }
  return std::nullopt;
}

/// Success is told by the output, since a process that ignores SIGCHLD gets no exit status.
CommandResult run_compiler(std::vector<std::string> command, std::string_view text) {
  const PrivateDirectory directory;
  for (const EmbeddedFile& file : embedded_kernel_sources()) directory.write(file.name, file.text);
  directory.write("kernel", text);
  const fs::path& root = directory.path();
  command.insert(command.end(), {"-I", root, root / "kernel", "-o", root / "binary"});
  run_to_end(command, root / "log");
  std::error_code ignored;
  return {fs::exists(root / "binary", ignored) ? std::optional(directory.read("binary")) : std::nullopt,
          directory.read("log")};
}

}  // namespace matmux::jit
