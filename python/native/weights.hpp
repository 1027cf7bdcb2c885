// Weight arguments: plain arrays, and matmux.PackedWeight.
#pragma once

#include <string>

#include "python/native/call_frame.hpp"

namespace matmux::python {

/// A matrix or a stack of them, with the shape that Python sees.
class Weight {
 public:
  Weight(CallFrame& call, std::string_view name, nb::handle object);

  [[nodiscard]] bool is_stacked() const { return is_stacked_; }
  [[nodiscard]] const View& view() const { return view_; }
  [[nodiscard]] std::string_view name() const { return array_->name(); }
  [[nodiscard]] std::vector<std::int64_t> shape() const;

 private:
  Array* array_;
  View view_;
  bool is_stacked_;
};

bool is_packed_weight(nb::handle object);

/// The array that holds a packed weight's bytes.
nb::object memory_of(nb::handle packed);

/// PackedWeight.form. It is text so that it can be an argument of a PyTorch operator, and starts with the
/// format, N, K and the group, which Python reads too.
std::string form_text(const ConstView& packed);

}  // namespace matmux::python
