#include "backend/cuda/driver.hpp"
#include "tests/fixtures.hpp"

namespace matmux::test {
namespace {

class DeviceResetDeathTest : public DeviceTest {
 protected:
  void SetUp() override { open("cuda:0"); }

  /// The second product has a long K and few tiles, so it borrows scratch memory.
  [[nodiscard]] bool multiplies() const {
    return Trial(context(), {.m = 16, .n = 256, .k = 512}).run() == kRight &&
           Trial(context(), {.m = 8, .n = 64, .k = 65536}).run() == kRight;
  }

  /// This is what cudaDeviceReset() calls.
  static bool resets() {
    return cuda::driver().library.find<decltype(cuDevicePrimaryCtxReset)>("cuDevicePrimaryCtxReset_v2")(0) ==
           CUDA_SUCCESS;
  }
};

TEST_F(DeviceResetDeathTest, AContextGoesOnWorking) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // a fresh process, so that no other test's GPU is reset
  EXPECT_EXIT(std::_Exit(multiplies() && resets() && multiplies() ? 0 : 1), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace matmux::test
