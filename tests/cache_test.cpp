#include "jit/cache.hpp"

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>

#include "tests/fixtures.hpp"

namespace matmux::test {
namespace {

namespace fs = std::filesystem;

struct CountingCompiler : jit::Compiler {
  [[nodiscard]] std::string identity() const override { return version; }
  [[nodiscard]] jit::Compiled compile(const jit::Source& source) const override {
    ++runs;
    return {binary_of(source), "a remark"};
  }
  static std::string binary_of(const jit::Source& source) { return std::string(100000, '\0') + source.text; }

  std::string version = "1";
  mutable int runs = 0;
};

class KernelCache : public testing::Test {
 protected:
  /// Whether getting the source compiled it. Either way the result must be right.
  bool compiles(const jit::Source& wanted) {
    const int before = compiler.runs;
    const jit::Compiled found = jit::Cache(directory, jit::Cache::Saving::if_possible).get(wanted, compiler);
    EXPECT_EQ(found.binary, CountingCompiler::binary_of(wanted));
    EXPECT_EQ(found.slowdown, "a remark");
    return compiler.runs != before;
  }

  [[nodiscard]] fs::path entry() const { return fs::directory_iterator(directory)->path(); }

  TemporaryDirectory home;
  fs::path directory = home.path() / "deep" / "cache";
  CountingCompiler compiler;
  jit::Source source{"entry", "text", {"-arch=sm_90a"}};
};

TEST_F(KernelCache, IsKeyedBySourceFlagsAndCompiler) {
  EXPECT_TRUE(compiles(source));
  EXPECT_FALSE(compiles(source));
  EXPECT_TRUE(compiles({"entry", "other text", source.flags}));
  EXPECT_TRUE(compiles({"entry", "text", {"-arch=sm_80"}}));
  compiler.version = std::string("2");
  EXPECT_TRUE(compiles(source));
}

TEST_F(KernelCache, RebuildsADamagedEntry) {
  compiles(source);
  for (const std::uintmax_t size : {0, 10, 5000}) {
    fs::resize_file(entry(), size);
    EXPECT_TRUE(compiles(source));
  }
  std::fstream(entry(), std::ios::in | std::ios::out).seekp(777) << 'x';
  EXPECT_TRUE(compiles(source));
  EXPECT_FALSE(compiles(source));
}

TEST_F(KernelCache, IsPrivateAndDistrustsWhatOthersCouldWrite) {
  compiles(source);
  EXPECT_EQ(fs::status(directory).permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::status(entry()).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  fs::permissions(entry(), fs::perms::others_write, fs::perm_options::add);
  EXPECT_TRUE(compiles(source));
}

TEST_F(KernelCache, IsOptionalWhereItCannotBeWritten) {
  std::ofstream(home.path() / "deep") << "a file, so that not even root can make a directory here";
  EXPECT_TRUE(compiles(source));
  EXPECT_TRUE(compiles(source));
  EXPECT_THAT(
      error_of([&] { (void)jit::Cache(directory, jit::Cache::Saving::required).get(source, compiler); }),
      HasSubstr("cannot write"));
}

TEST_F(KernelCache, EightColdProcessesSurviveOneKilledMidWrite) {
  std::vector<pid_t> children(8);
  for (pid_t& child : children) {
    child = ::fork();
    if (child != 0) continue;
    jit::Source wanted = source;
    if (&child == children.data()) {
      // The signal for passing this limit kills it, on an entry that no other process can have cached.
      const rlimit half_an_entry{50000, 50000};
      const rlimit no_core{0, 0};
      ::setrlimit(RLIMIT_FSIZE, &half_an_entry);
      ::setrlimit(RLIMIT_CORE, &no_core);
      std::signal(SIGXFSZ, SIG_DFL);
      wanted.text = "the victim's";
    }
    compiles(wanted);
    ::_exit(HasFailure() ? 1 : 0);
  }
  for (const pid_t child : children) {
    int status = 0;
    ::waitpid(child, &status, 0);
    EXPECT_TRUE(child == children[0] ? WIFSIGNALED(status) : status == 0);
  }
  EXPECT_FALSE(compiles(source));
  EXPECT_TRUE(compiles({"entry", "the victim's", source.flags}));
}

}  // namespace
}  // namespace matmux::test
