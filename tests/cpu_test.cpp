#include <hwy/targets.h>

#include "tests/fixtures.hpp"

namespace matmux::test {
namespace {

TEST(Cpu, EveryInstructionSetOfThisMachineIsRight) {
  const Context context({.device = "cpu"});
  for (const auto instruction_set : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(instruction_set);
    EXPECT_THAT(context.compiler(), HasSubstr(hwy::TargetName(instruction_set)));
    for (const DType type : kInputDTypes) {
      for (const std::int64_t m : {3, 21})
        EXPECT_EQ(Trial(context, {m, 50, 1111, type}).run(), kRight) << context.compiler();
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace
}  // namespace matmux::test
