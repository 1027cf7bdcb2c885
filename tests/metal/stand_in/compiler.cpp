#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <vector>

#include "tests/metal/stand_in/shader.hpp"

namespace stand_in {
namespace {

/// Gives each of the kernel's parameters what its attribute names: [[buffer(0)]] becomes lane.buffer(0).
std::string with_launcher(std::string source, std::string& entry) {
  constexpr std::string_view keyword = "kernel void ";
  const std::size_t name = source.rfind(keyword) + keyword.size();
  entry = source.substr(name, source.find('(', name) - name);
  std::string arguments;
  for (std::size_t open = 0; (open = source.find("[[", name)) != std::string::npos;) {
    const std::size_t length = source.find("]]", open) - open - 2;
    arguments += (arguments.empty() ? "lane." : ", lane.") + source.substr(open + 2, length);
    source.erase(open, length + 4);
  }
  return source + "#undef threadgroup\nextern \"C\" void launch(const stand_in::Lane& lane) { " + entry +
         "(" + arguments + "); }\n";
}

const char* sanitizer() {
  if (::dlsym(RTLD_DEFAULT, "__asan_init") != nullptr) return "-fsanitize=address";
  if (::dlsym(RTLD_DEFAULT, "__tsan_init") != nullptr) return "-fsanitize=thread";
  return "-fno-sanitize=all";
}

/// With a bare environment, since the compiler should not have the sanitizer preloaded.
bool succeeds(std::vector<const char*> command, const std::string& log) {
  const char* search_path = std::getenv("PATH");
  const std::string path = std::string("PATH=") + (search_path != nullptr ? search_path : "");
  const char* const environment[] = {path.c_str(), nullptr};
  command.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(), O_WRONLY | O_CREAT, 0600);
  pid_t child = 0;
  const int error = ::posix_spawn(&child, command[0], &actions, nullptr, const_cast<char**>(command.data()),
                                  const_cast<char**>(environment));
  ::posix_spawn_file_actions_destroy(&actions);
  int status = 0;
  require(error == 0 && ::waitpid(child, &status, 0) == child, "the C++ compiler did not run");
  return status == 0;
}

Shader build(const std::string& source) {
  std::string directory = std::filesystem::temp_directory_path() / "matmux-shader-XXXXXX";
  require(::mkdtemp(directory.data()) != nullptr, "there is no temporary directory");
  const std::string text = directory + "/shader.cpp";
  const std::string binary = directory + "/shader.so";
  const std::string log = directory + "/log";
  Shader shader;
  std::ofstream(text) << with_launcher(source, shader.entry);
  if (succeeds({STAND_IN_COMPILER, "-std=c++17", "-pedantic-errors", "-Werror=long-long",
                "-D__METAL_VERSION__=400", "-nostdinc", "-I", STAND_IN_HEADERS, "-Og", "-fno-strict-aliasing",
                "-fno-exceptions", sanitizer(), "-shared", "-fPIC", "-nostdlib", text.c_str(), "-o",
                binary.c_str()},
               log)) {
    void* library = ::dlopen(binary.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) reject(::dlerror());
    shader.kernel = reinterpret_cast<void (*)(const Lane&)>(::dlsym(library, "launch"));
  }
  std::ifstream messages(log);
  std::getline(messages, shader.log, '\0');
  std::filesystem::remove_all(directory);
  return shader;
}

}  // namespace

const Shader& compile(const std::string& source) {
  static auto& known = *new std::map<std::string, Shader>;
  const auto found = known.find(source);
  return found != known.end() ? found->second : known.emplace(source, build(source)).first->second;
}

}  // namespace stand_in
