// Element types as DLPack, NumPy and PyTorch know them.
#pragma once

#include <nanobind/ndarray.h>

#include <string>

#include "matmux/dtype.hpp"

namespace matmux::python {

namespace nb = nanobind;

/// What str() gives.
inline std::string text_of(nb::handle object) { return nb::str(object).c_str(); }

/// How a new array lies in memory. The GPU kernels read group scales fastest when they are M-major
/// (`tokens_first`): one group's scales for all tokens are contiguous, and padded to a multiple of four.
enum class Order { packed, tokens_first };

struct KnownType {
  DType type;
  nb::dlpack::dtype_code code;
  const char* name;  ///< in NumPy or ml_dtypes, and in PyTorch
};

inline constexpr KnownType kKnownTypes[] = {
    {DType::bf16, nb::dlpack::dtype_code::Bfloat, "bfloat16"},
    {DType::e4m3, nb::dlpack::dtype_code::Float8_E4M3FN, "float8_e4m3fn"},
    {DType::f32, nb::dlpack::dtype_code::Float, "float32"},
    {DType::f16, nb::dlpack::dtype_code::Float, "float16"},
    {DType::e5m2, nb::dlpack::dtype_code::Float8_E5M2, "float8_e5m2"},
    {DType::e4m3fnuz, nb::dlpack::dtype_code::Float8_E4M3FNUZ, "float8_e4m3fnuz"},
    {DType::e5m2fnuz, nb::dlpack::dtype_code::Float8_E5M2FNUZ, "float8_e5m2fnuz"},
    {DType::i8, nb::dlpack::dtype_code::Int, "int8"},
    {DType::i32, nb::dlpack::dtype_code::Int, "int32"}};

/// The place of a type in kKnownTypes.
std::size_t index_of(DType type);

/// From a name, or from a dtype of NumPy's or PyTorch's.
DType dtype_from(std::string_view operation, std::string_view argument, nb::handle object);

[[noreturn]] void refuse_type(std::string_view operation, std::string_view argument, nb::handle dtype);

}  // namespace matmux::python
