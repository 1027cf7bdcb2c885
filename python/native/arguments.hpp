// Python's arguments, as the library's views and options.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>

#include "python/native/site.hpp"
#include "support/fail.hpp"

namespace matmux::python {

using Text = std::optional<std::string_view>;

template <class Enum>
Enum pick(const Site& site, std::string_view argument, std::string_view word,
          std::initializer_list<std::pair<std::string_view, Enum>> choices) {
  for (const auto& [name, value] : choices) {
    if (name == word) return value;
  }
  std::string names;
  for (const auto& choice : choices) names.append(names.empty() ? "" : ", ").append(choice.first);
  fail(ErrorKind::argument, "{}: {} must be one of {}, but it is '{}'", site.operation(), argument, names,
       word);
}

inline Pdl pdl_from(const Site& site, Text word) {
  if (!word) return Pdl::automatic;
  return pick<Pdl>(
      site, "pdl", *word,
      {{"off", Pdl::off}, {"on", Pdl::on}, {"at_beginning", Pdl::at_beginning}, {"no_wait", Pdl::no_wait}});
}

inline void require_dimensions(const Site& site, const Array& array, std::size_t fewest, std::size_t most) {
  if (array.shape().size() < fewest || array.shape().size() > most) {
    fail(ErrorKind::argument, "{}: {} must have {} {} dimension(s), but it is {}", site.operation(),
         array.name(),
         fewest == most                  ? "exactly"
         : array.shape().size() < fewest ? "at least"
                                         : "at most",
         array.shape().size() < fewest ? fewest : most, text_of(array.shape()));
  }
}

/// The first array, whose leading dimensions count the tokens.
inline View tokens_of(Site& site) {
  require_dimensions(site, site.first(), 1, SIZE_MAX);
  return site.first().matrix();
}

inline View matrix_of(Site& site, Array& array, std::size_t fewest_dimensions = 0) {
  require_dimensions(site, array, fewest_dimensions, 2);
  return array.matrix();
}

/// A row for each token, and so many columns.
inline std::vector<std::int64_t> per_token(Site& site, std::int64_t cols) {
  std::vector<std::int64_t> shape(site.first().shape().begin(), site.first().shape().end());
  shape.back() = cols;
  return shape;
}

inline View require_per_token(Site& site, Array& array, std::int64_t cols) {
  if (array.shape().empty() || array.shape().back() != cols ||
      !std::ranges::equal(array.leading(), site.first().leading())) {
    fail(ErrorKind::argument, "{}: {} must be {}, as {} is {}, but it is {}", site.operation(), array.name(),
         text_of(per_token(site, cols)), site.first().name(), text_of(site.first().shape()),
         text_of(array.shape()));
  }
  return array.matrix();
}

/// Python's and NumPy's plain numbers.
inline std::optional<double> number_from(nb::handle object) {
  if (nb::hasattr(object.type(), "__len__") || !nb::hasattr(object.type(), "__float__")) return std::nullopt;
  return nb::cast<double>(nb::float_(object));
}

inline Scale scale_from(Site& site, std::string_view name, nb::handle object, bool is_of_tokens = false) {
  if (object.is_none()) return {};
  if (const std::optional<double> number = site.is_like_first(object) ? std::nullopt : number_from(object))
    return *number;
  Array& array = site.input(name, object);
  const Shape shape = array.shape();
  if (!is_of_tokens) return matrix_of(site, array);
  if (shape.size() > 2) return require_per_token(site, array, shape.back());
  // A vector has a scale for each token, unless the tokens are one vector themselves.
  return shape.size() == 1 && site.first().shape().size() > 1 ? array.matrix().transposed() : array.matrix();
}

inline std::int64_t result_cols(std::int64_t n, const Options& options) {
  return options.activation == Activation::swiglu ? n / 2 : n;
}

inline Options steps_from(Site& site, std::int64_t n, nb::handle bias, nb::handle residual, Text activation) {
  Options options;
  if (activation) options.activation = parse_activation(*activation);
  if (!bias.is_none()) options.bias = matrix_of(site, site.input("bias", bias));
  if (!residual.is_none()) {
    options.residual = require_per_token(site, site.input("residual", residual), result_cols(n, options));
  }
  return options;
}

}  // namespace matmux::python
