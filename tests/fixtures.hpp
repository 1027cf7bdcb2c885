#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <optional>
#include <string>

#include "bench/trial.hpp"
#include "matmux/matmux.hpp"

namespace matmux::test {

using bench::Case;
using bench::Mirrored;
using bench::Trial;
using bench::Values;
using testing::AllOf;
using testing::HasSubstr;

inline const std::optional<std::string> kRight = std::nullopt;

/// The message of the Error that `action` throws.
template <class Action>
std::string error_of(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "(nothing was thrown)";
}

/// Skips the test where the device is absent.
class DeviceTest : public testing::Test {
 protected:
  void open(const std::string& device) {
    const std::string absence = error_of([&] { context_.emplace(ContextOptions{.device = device}); });
    if (!context_) GTEST_SKIP() << absence;
  }

  [[nodiscard]] const Context& context() const { return *context_; }

  /// A row-major matrix on the device.
  Mirrored matrix(DType type, std::int64_t rows, std::int64_t cols,
                  const std::function<float(std::int64_t, std::int64_t)>& value) const {
    Mirrored made(context(), type, rows, cols);
    made.fill(value);
    return made;
  }

 private:
  std::optional<Context> context_;
};

class OnEachDevice : public DeviceTest, public testing::WithParamInterface<const char*> {
 protected:
  void SetUp() override { open(GetParam()); }
};

#define MATMUX_ON_EACH_DEVICE(Suite)                                  \
  INSTANTIATE_TEST_SUITE_P(On, Suite, testing::Values("cpu", "cuda"), \
                           [](const auto& test) { return test.param; })

class TemporaryDirectory {
 public:
  TemporaryDirectory() {
    std::string name = testing::TempDir() + "matmux-XXXXXX";
    if (::mkdtemp(name.data()) == nullptr) throw std::runtime_error("cannot make " + name);
    path_ = name;
  }
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;
  ~TemporaryDirectory() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace matmux::test
