#include "matmux/dtype.hpp"

#include "support/fail.hpp"
#include "support/text.hpp"

namespace matmux {
namespace {

struct Spelling {
  std::string_view name;
  DType type;
};

/// A type's first spelling is its name.
constexpr Spelling kSpellings[] = {
    {"e4m3", DType::e4m3},        {"float8_e4m3fn", DType::e4m3},
    {"fp8", DType::e4m3},         {"e5m2", DType::e5m2},
    {"float8_e5m2", DType::e5m2}, {"bf16", DType::bf16},
    {"bfloat16", DType::bf16},    {"f16", DType::f16},
    {"float16", DType::f16},      {"fp16", DType::f16},
    {"f32", DType::f32},          {"float32", DType::f32},
    {"fp32", DType::f32},
};

}  // namespace

std::string_view name_of(DType type) {
  for (const Spelling& spelling : kSpellings) {
    if (spelling.type == type) return spelling.name;
  }
  fail(ErrorKind::type, "{} is not a DType", static_cast<int>(type));
}

DType parse_dtype(std::string_view name) {
  for (const Spelling& spelling : kSpellings) {
    if (equal_ignoring_case(spelling.name, name)) return spelling.type;
  }
  fail(ErrorKind::type, "unknown type '{}': the types are e4m3, e5m2, bf16, f16 and f32", name);
}

}  // namespace matmux
