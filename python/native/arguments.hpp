// Python's arguments, as the library's views and options.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>

#include "python/native/call_frame.hpp"
#include "python/native/pytorch.hpp"
#include "support/fail.hpp"

namespace matmux::python {

using Text = std::optional<std::string_view>;

template <class Enum>
Enum pick(const CallFrame& call, std::string_view argument, std::string_view word,
          std::initializer_list<std::pair<std::string_view, Enum>> choices) {
  for (const auto& [name, value] : choices) {
    if (name == word) return value;
  }
  std::string names;
  for (const auto& choice : choices) names.append(names.empty() ? "" : ", ").append(choice.first);
  fail(ErrorKind::argument, "{}: {} must be one of {}, but it is '{}'", call.operation(), argument, names,
       word);
}

/// A tracer would record the allocation of the result, but not the kernel that fills it.
inline void refuse_tracers(std::string_view operation, nb::handle first, Text remedy = {}) {
  const PyTorch* torch = PyTorch::imported();
  if (torch == nullptr || !torch->owns(first) || !torch->is_tracing()) return;
  fail(ErrorKind::argument,
       "{0}: torch.jit.trace, make_fx or torch.export is tracing, and cannot record matmux.{0}; {1}",
       operation,
       remedy.value_or(fmt::format("call matmux.torch.{}, which is a registered operator", operation)));
}

inline Pdl pdl_from(const CallFrame& call, Text word) {
  if (!word) return Pdl::automatic;
  return pick<Pdl>(
      call, "pdl", *word,
      {{"off", Pdl::off}, {"on", Pdl::on}, {"at_beginning", Pdl::at_beginning}, {"no_wait", Pdl::no_wait}});
}

inline void require_dimensions(const CallFrame& call, const Array& array, std::size_t fewest,
                               std::size_t most) {
  if (array.shape().size() < fewest || array.shape().size() > most) {
    fail(ErrorKind::argument, "{}: {} must have {} {} dimension(s), but it is {}", call.operation(),
         array.name(),
         fewest == most                  ? "exactly"
         : array.shape().size() < fewest ? "at least"
                                         : "at most",
         array.shape().size() < fewest ? fewest : most, text_of(array.shape()));
  }
}

/// The first array, whose leading dimensions count the tokens.
inline View tokens_of(CallFrame& call) {
  require_dimensions(call, call.first(), 1, SIZE_MAX);
  return call.first().matrix();
}

inline View matrix_of(CallFrame& call, Array& array, std::size_t fewest_dimensions = 0) {
  require_dimensions(call, array, fewest_dimensions, 2);
  return array.matrix();
}

/// The shape that has the first array's leading dimensions, and then `cols`.
inline std::vector<std::int64_t> per_token(CallFrame& call, std::int64_t cols) {
  std::vector<std::int64_t> shape(std::from_range, call.first().leading());
  shape.push_back(cols);
  return shape;
}

inline void require_shape(CallFrame& call, const Array& array, Shape shape) {
  if (!std::ranges::equal(array.shape(), shape)) {
    fail(ErrorKind::argument, "{}: {} must be {}, as {} is {}, but it is {}", call.operation(), array.name(),
         text_of(shape), call.first().name(), text_of(call.first().shape()), text_of(array.shape()));
  }
}

inline View require_per_token(CallFrame& call, Array& array, std::int64_t cols) {
  const bool fits = !array.shape().empty() && array.shape().back() == cols &&
                    std::ranges::equal(array.leading(), call.first().leading());
  if (!fits) require_shape(call, array, per_token(call, cols));
  return array.matrix();
}

/// An array whose first dimension counts the matrices of a stack. Each has a number, a row or a matrix of it.
inline View per_matrix(CallFrame& call, Array& array) {
  require_dimensions(call, array, 0, 3);
  if (array.shape().size() == 3) return array.stack();
  const View rows = array.shape().size() == 2 ? array.matrix() : array.matrix().transposed();
  return {rows.data, rows.type,       1,         rows.cols,
          rows.cols, rows.col_stride, rows.rows, rows.rows > 1 ? rows.row_stride : 0};
}

/// Likewise for a bias, where a vector is one row that all the matrices share.
inline View row_per_matrix(CallFrame& call, Array& array) {
  return array.shape().size() == 1 ? array.matrix() : per_matrix(call, array);
}

/// `out`, or else a new array. `usual_type` stands for an `out_dtype` of None.
inline Array& result_from(CallFrame& call, nb::handle out, nb::handle out_dtype, Shape shape,
                          DType usual_type) {
  const DType type = out_dtype.is_none() ? usual_type : dtype_from(call.operation(), "out_dtype", out_dtype);
  if (out.is_none()) return call.new_output("out", shape, type);
  Array& given = call.output("out", out);
  if (!out_dtype.is_none() && given.type() != type) {
    fail(ErrorKind::type, "{}: out is {}, but out_dtype is {}", call.operation(), name_of(given.type()),
         name_of(type));
  }
  require_shape(call, given, shape);
  return given;
}

/// Python's and NumPy's plain numbers.
inline std::optional<double> number_from(nb::handle object) {
  if (nb::hasattr(object.type(), "__len__") || !nb::hasattr(object.type(), "__float__")) return std::nullopt;
  return nb::cast<double>(nb::float_(object));
}

/// A scale is None, a number or an array. `view_of(array)` says how an array is to be read.
template <class ViewOf>
Scale scale_from(CallFrame& call, std::string_view name, nb::handle object, const ViewOf& view_of) {
  if (object.is_none()) return {};
  if (const std::optional<double> number = call.is_like_first(object) ? std::nullopt : number_from(object))
    return *number;
  Array& array = call.input(name, object);
  array.widen();
  return view_of(array);
}

inline Scale scale_from(CallFrame& call, std::string_view name, nb::handle object) {
  return scale_from(call, name, object, [&](Array& array) { return matrix_of(call, array); });
}

inline std::int64_t result_cols(std::int64_t n, const Options& options) {
  return is_gated(options.activation) ? n / 2 : n;
}

/// The options that describe the epilogue of a product with `n` columns.
inline Options epilogue_from(CallFrame& call, std::int64_t n, nb::handle bias, nb::handle residual,
                             Text activation) {
  Options options;
  if (activation) options.activation = parse_activation(*activation);
  if (!bias.is_none()) options.bias = matrix_of(call, call.input("bias", bias));
  if (!residual.is_none()) {
    options.residual = require_per_token(call, call.input("residual", residual), result_cols(n, options));
  }
  return options;
}

}  // namespace matmux::python
