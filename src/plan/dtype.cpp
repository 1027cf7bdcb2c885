#include "matmux/dtype.hpp"

#include "matmux/pack.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace matmux {
namespace {

template <class Enum>
using Spelling = std::pair<std::string_view, Enum>;

// A value's first spelling is its name.
constexpr Spelling<DType> kTypes[] = {
    {"e4m3", DType::e4m3},
    {"float8_e4m3fn", DType::e4m3},
    {"fp8", DType::e4m3},
    {"e5m2", DType::e5m2},
    {"float8_e5m2", DType::e5m2},
    {"bf16", DType::bf16},
    {"bfloat16", DType::bf16},
    {"f16", DType::f16},
    {"float16", DType::f16},
    {"fp16", DType::f16},
    {"f32", DType::f32},
    {"float32", DType::f32},
    {"fp32", DType::f32},
    {"i8", DType::i8},
    {"int8", DType::i8},
    {"i32", DType::i32},
    {"int32", DType::i32},
    {"e4m3fnuz", DType::e4m3fnuz},
    {"float8_e4m3fnuz", DType::e4m3fnuz},
    {"e5m2fnuz", DType::e5m2fnuz},
    {"float8_e5m2fnuz", DType::e5m2fnuz},
};

constexpr Spelling<Activation> kActivations[] = {
    {"none", Activation::none},
    {"relu", Activation::relu},
    {"gelu", Activation::gelu},
    {"gelu_tanh", Activation::gelu_tanh},
    {"silu", Activation::silu},
    {"swiglu", Activation::swiglu},
    {"geglu", Activation::geglu},
    {"geglu_tanh", Activation::geglu_tanh},
    {"swiglu_oai", Activation::swiglu_oai},
};

constexpr Spelling<Format> kFormats[] = {{"plain", Format::plain},
                                         {"int4", Format::int4},
                                         {"mxfp4", Format::mxfp4},
                                         {"nvfp4", Format::nvfp4},
                                         {"lossless", Format::lossless}};

template <class Enum, std::size_t kCount>
std::string_view spell(const Spelling<Enum> (&spellings)[kCount], Enum value, std::string_view what) {
  for (const auto& [name, known] : spellings) {
    if (known == value) return name;
  }
  fail(ErrorKind::argument, "{} is no {}", static_cast<int>(value), what);
}

template <class Enum, std::size_t kCount>
Enum parse(const Spelling<Enum> (&spellings)[kCount], std::string_view text, std::string_view what) {
  std::string names;
  for (const auto& [name, value] : spellings) {
    if (equal_ignoring_case(name, text)) return value;
    if (name == spell(spellings, value, what)) names.append(names.empty() ? "" : ", ").append(name);
  }
  fail(ErrorKind::argument, "unknown {0} '{1}': the {0}s are {2}", what, text, names);
}

}  // namespace

std::string_view name_of(DType type) { return spell(kTypes, type, "type"); }
std::string_view name_of(Activation activation) { return spell(kActivations, activation, "activation"); }
std::string_view name_of(Format format) { return spell(kFormats, format, "format"); }
Format parse_format(std::string_view name) { return parse(kFormats, name, "format"); }
DType parse_dtype(std::string_view name) { return parse(kTypes, name, "type"); }
Activation parse_activation(std::string_view name) { return parse(kActivations, name, "activation"); }

}  // namespace matmux
