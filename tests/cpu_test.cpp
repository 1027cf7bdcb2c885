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
      for (const std::int64_t m : {3, 21}) {
        for (const bool is_n_by_k : {true, false}) {
          const Case spec{.m = m, .n = 50, .k = 1111, .a_type = type, .b = {.transposed = is_n_by_k}};
          EXPECT_EQ(Trial(context, spec).run(), kRight) << context.compiler();
        }
      }
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace
}  // namespace matmux::test
