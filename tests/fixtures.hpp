#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "matmux/matmux.hpp"
#include "support/absent_device.hpp"
#include "verify/supported_types.hpp"

namespace matmux::test {

using testing::AllOf;
using testing::HasSubstr;
using verify::Case;
using verify::MirroredMatrix;
using verify::Trial;
using verify::Values;

inline const std::optional<std::string> kRight = std::nullopt;

/// Where the shared correctness suite runs.
inline constexpr std::array kDevices{"cpu", "cuda", "hip", "metal"};

/// Whether the device is a software model, which is too slow for the largest cases.
inline bool is_on_a_model() { return std::getenv("MATMUX_TEST_ON_A_MODEL") != nullptr; }

/// A config for each of the NVIDIA cards that have families of their own.
struct ConfigByCard {
  const char* hopper = nullptr;
  const char* blackwell = nullptr;

  [[nodiscard]] std::optional<Config> on(const Device& device) const {
    const char* name = device.architecture == 90        ? hopper
                       : device.architecture / 10 == 10 ? blackwell
                                                        : nullptr;
    return name != nullptr ? std::optional(parse_config(name)) : std::nullopt;
  }
};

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

/// MATMUX_REQUIRE_GPU=1 says that the machine has a GPU, of any vendor.
inline bool lacks_a_required_gpu() {
  const char* required = std::getenv("MATMUX_REQUIRE_GPU");
  if (required == nullptr || std::string_view(required) != "1") return false;
  static const bool lacks_one = Context({.device = "auto"}).device().platform == Platform::cpu;
  return lacks_one;
}

/// Skips the test where the device is absent. One that is there but does not open fails the test, and a
/// software model is never absent.
class DeviceTest : public testing::Test {
 protected:
  void open(const std::string& device) {
    try {
      context_ = std::make_unique<Context>(ContextOptions{.device = device});
    } catch (const AbsentDevice& absence) {
      if (is_on_a_model() || lacks_a_required_gpu()) throw;
      GTEST_SKIP() << absence.what();
    }
  }

  [[nodiscard]] const Context& context() const { return *context_; }

  [[nodiscard]] bool takes(DType input, DType output = DType::f32) const {
    return verify::supports_types(context().device(), input, output);
  }

  /// e4m3, or what the device takes in its place.
  [[nodiscard]] DType narrow() const {
    return verify::nearest_supported_input(DType::e4m3, context().device());
  }

  [[nodiscard]] Case adapted(const Case& spec) const {
    return verify::with_supported_types(spec, context().device());
  }

  /// A row-major matrix on the device.
  MirroredMatrix matrix(DType type, std::int64_t rows, std::int64_t cols,
                        const std::function<float(std::int64_t, std::int64_t)>& value) const {
    MirroredMatrix made(context(), type, rows, cols);
    made.fill(value);
    return made;
  }

 private:
  std::unique_ptr<Context> context_;
};

class OnEachDevice : public DeviceTest, public testing::WithParamInterface<const char*> {
 protected:
  void SetUp() override { open(GetParam()); }
};

#define MATMUX_ON_EACH_DEVICE(Suite)                               \
  INSTANTIATE_TEST_SUITE_P(On, Suite, testing::ValuesIn(kDevices), \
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
