#include <random>
#include <set>

#include "plan/overlap.hpp"
#include "tests/fixtures.hpp"

namespace matmux::test {
namespace {

class Arguments : public testing::Test {
 protected:
  /// The error, once it is known that the refused call wrote nothing.
  std::string refusal(const View& to, const ConstView& left, const ConstView& right,
                      const Options& options = {}) {
    std::string message = error_of([&] { matmul(to, left, right, context, options); });
    EXPECT_THAT(memory, testing::Each(1.0F));
    return message;
  }

  Context context{{.device = "cpu"}};
  std::vector<float> memory = std::vector<float>(300, 1);
  View a = view(memory.data(), 4, 6);
  View b = view(memory.data() + 100, 6, 5);
  View c = view(memory.data() + 200, 4, 5);
};

TEST_F(Arguments, ShapesMustAgree) {
  EXPECT_THAT(refusal(c, a, b.transposed()),
              AllOf(HasSubstr("a is (4,6) and b is (5,6)"), HasSubstr("is passed transposed")));
  EXPECT_THAT(refusal(c.transposed(), a, b), AllOf(HasSubstr("c must be (4,5)"), HasSubstr("it is (5,4)")));
}

TEST_F(Arguments, ScratchComesFromTheCallersAllocatorWhichMustAlignIt) {
  struct Lender final : Allocator {
    Buffer borrow(std::size_t bytes, Stream /*stream*/) override {
      asked = bytes;
      return {Buffer(), room + offset};
    }
    alignas(256) std::byte room[512]{};
    std::size_t asked = 0, offset = 4;
  } lender;
  const Options options{.config = parse_config("cpu_blocked-8x32x128-planes1"), .allocator = &lender};
  EXPECT_THAT(refusal(c, a, b, options), HasSubstr("must give 80 bytes aligned to 256"));
  lender.offset = 0;
  matmul(c, a, b, context, options);
  EXPECT_EQ(lender.asked, 80);
  EXPECT_EQ(memory[200], 6);
}

TEST_F(Arguments, TypesMustBeKnownPairs) {
  EXPECT_THAT(refusal(c, {a.data, DType::bf16, 4, 6}, b), HasSubstr("a is bf16 and b is f32"));
  EXPECT_THAT(refusal({c.data, DType::i32, 4, 5}, a, b), HasSubstr("it is i32 for f32"));
}

TEST_F(Arguments, IntegerResultsTakeNoFloatSteps) {
  const View whole{c.data, DType::i32, 4, 5};
  const View left{a.data, DType::i8, 4, 6};
  const View right{b.data, DType::i8, 6, 5};
  for (const Options& options :
       {Options{.scale_a = 2}, Options{.scale_b = a.block(0, 0, 1, 1)}, Options{.bias = a.block(0, 0, 1, 5)},
        Options{.activation = Activation::relu}, Options{.out_scale = 2}}) {
    EXPECT_THAT(refusal(whole, left, right, options), HasSubstr("never passes through a float"));
  }
  EXPECT_THAT(refusal(whole, {a.data, DType::i8, 4, 131072, 0, 0}, {b.data, DType::i8, 131072, 5, 0, 0}),
              HasSubstr("K is 131072"));
}

TEST_F(Arguments, StepsMustFit) {
  EXPECT_THAT(refusal(c, a, b, {.bias = a.block(0, 0, 1, 4)}),
              HasSubstr("bias must be (1,5), but it is (1,4)"));
  EXPECT_THAT(refusal(c, a, b, {.bias = View{a.data, DType::e4m3, 1, 5}}),
              HasSubstr("bias must be bf16 or f16 or f32"));
  EXPECT_THAT(refusal(c, a, b, {.residual = a}), HasSubstr("residual must be (4,5)"));
  EXPECT_THAT(refusal(c, a, b, {.residual = view(memory.data() + 201, 4, 5)}),
              HasSubstr("c must not overlap residual"));
  EXPECT_THAT(refusal(c, a, b, {.residual = View{c.data, DType::bf16, 4, 5}}),
              HasSubstr("c must not overlap residual"));
  EXPECT_THAT(refusal(c, a, b, {.activation = Activation::swiglu}), HasSubstr("c must be (4,2)"));
  EXPECT_THAT(refusal(c.block(0, 0, 4, 2), a, b, {.activation = Activation::swiglu}), HasSubstr("even N"));
  EXPECT_THAT(refusal(c, a, b, {.out_scale = a}), HasSubstr("out_scale must be (1,1)"));
}

TEST_F(Arguments, ABuffersNameIsNeverCode) {
  for (const char* name : {"", "1st", "v", "x) { evil(); } void f(int y", "twice"}) {
    EXPECT_THAT(refusal(c, a, b, {.epilogue = "v", .buffers = {{"twice", a}, {name, a}}}),
                HasSubstr("must be an identifier"));
  }
  EXPECT_THAT(refusal(c, a, b, {.buffers = {{"unused", a}}}), HasSubstr("there is neither"));
}

TEST_F(Arguments, ViewsMustBeAddressable) {
  EXPECT_THAT(refusal(c, {nullptr, DType::f32, 4, 6}, b),
              HasSubstr("a is (4,6), but its data pointer is null"));
  EXPECT_THAT(refusal(c, {a.data, DType::f32, -4, 6}, b), HasSubstr("a is (-4,6)"));
  EXPECT_THAT(refusal(c, a, {b.data, DType::f32, 6, kMaxExtent + 1}), HasSubstr("2147483648"));
  EXPECT_THAT(refusal(c, {a.data, DType::f32, 4, 6, INT64_MAX}, b), HasSubstr("2^60"));
  EXPECT_THAT(refusal(c, {static_cast<char*>(a.data) + 1, DType::f32, 4, 6}, b),
              HasSubstr("aligned to its 4-byte"));
}

TEST_F(Arguments, OutputMustNotOverlap) {
  EXPECT_THAT(refusal({c.data, DType::f32, 4, 5, 0}, a, b), HasSubstr("c's elements must not share memory"));
  EXPECT_THAT(refusal(view(memory.data() + 23, 4, 5), a, b), HasSubstr("c must not overlap a"));
  EXPECT_THAT(refusal(view(memory.data() + 81, 4, 5), a, b), HasSubstr("c must not overlap b"));
  EXPECT_THAT(refusal(c, a, b, {.scale_b = c.block(1, 1, 1, 1)}), HasSubstr("c must not overlap scale_b"));
}

TEST_F(Arguments, BlocksOfOneMatrixMayInterleave) {
  const View whole = view(memory.data(), 4, 11);
  matmul(whole.block(0, 6, 4, 5), whole.block(0, 0, 4, 6), b, context);
  EXPECT_EQ(memory[43], 6);
}

TEST_F(Arguments, OptionsAreCheckedNotIgnored) {
  int stream = 0;
  EXPECT_THAT(refusal(c, a, b, {.scale_a = a.block(0, 0, 4, 2)}),
              HasSubstr("(4,1) per token or (4,1) per group, but it is (4,2)"));
  EXPECT_THAT(refusal(c, a, b, {.scale_b = View{a.data, DType::bf16, 1, 1}}),
              HasSubstr("scale_b must be f32"));
  EXPECT_THAT(refusal(c, a, b, {.split_k = 0}), HasSubstr("split_k must be at least 1"));
  EXPECT_THAT(refusal(c, a, b, {.config = parse_config("sm80_general-64x64x64")}),
              HasSubstr("for other devices"));
  EXPECT_THAT(refusal(c, a, b, {.stream = &stream}), HasSubstr("the CPU takes no stream"));
}

TEST(ContextOptions, AnUnknownDeviceIsNamed) {
  EXPECT_THAT(error_of([] { const Context context({.device = "cuda:x"}); }), HasSubstr("'cuda:x'"));
}

std::multiset<const void*> bytes_of(const ConstView& v) {
  std::multiset<const void*> bytes;
  for (int i = 0; i < v.rows * v.cols * size_of(v.type); ++i) {
    const std::int64_t element = i / size_of(v.type);
    bytes.insert(static_cast<const char*>(v.address(element / v.cols, element % v.cols)) +
                 i % size_of(v.type));
  }
  return bytes;
}

TEST(Overlap, AgreesWithCountingEveryByte) {
  std::mt19937 random(7);
  const auto between = [&](int low, int high) { return std::uniform_int_distribution(low, high)(random); };
  std::vector<float> memory(400);
  const auto any_view = [&] {
    return ConstView{&memory[between(180, 220)],
                     kFloatDTypes[between(0, 4)],
                     between(1, 5),
                     between(1, 5),
                     between(-12, 12),
                     between(-12, 12)};
  };
  for (int round = 0; round < 20000; ++round) {
    const ConstView x = any_view();
    const ConstView y = any_view();
    const auto of_x = bytes_of(x);
    const auto of_y = bytes_of(y);
    ASSERT_EQ(overlaps_itself(x), std::adjacent_find(of_x.begin(), of_x.end()) != of_x.end());
    const bool shared =
        std::any_of(of_x.begin(), of_x.end(), [&](const void* byte) { return of_y.contains(byte); });
    ASSERT_TRUE(!shared || may_overlap(x, y)) << "round " << round;
  }
}

}  // namespace
}  // namespace matmux::test
