#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "matmux/options.hpp"
#include "python/native/types.hpp"

namespace matmux::python {

using Shape = std::span<const std::int64_t>;

/// Such as "(2,3,4)".
std::string text_of(Shape shape);

/// An argument that is a NumPy array, a PyTorch tensor or any DLPack array. It keeps the memory alive.
class Array {
 public:
  enum class Library { numpy, pytorch, other };
  enum class Access { read, write, indices };  ///< Indices are read, and may be 64-bit integers.

  Array(std::string_view operation, std::string_view name, nb::handle object, Access access = Access::read);

  /// A new array of this one's library, on its device.
  [[nodiscard]] Array empty(std::string_view name, Shape shape, DType type,
                            Order order = Order::packed) const;

  /// With the last dimension as its columns, and all others as its rows. If the rows are not evenly spaced in
  /// memory, an input is replaced by a packed copy, and an output is refused.
  [[nodiscard]] View matrix();

  /// A matrix as it is, or a 3-D array as a batch of them. It is never copied.
  [[nodiscard]] View stack() const;

  /// As matrix(), for an array of Access::indices.
  [[nodiscard]] Indices indices();

  /// Replaces a 16-bit floating-point array by an FP32 copy, which is how the kernels read scales.
  void widen();

  [[nodiscard]] std::string_view name() const { return name_; }
  [[nodiscard]] const nb::object& object() const { return object_; }
  [[nodiscard]] Library library() const { return library_; }
  [[nodiscard]] nb::dlpack::device device() const { return device_; }
  [[nodiscard]] DType type() const { return type_; }
  [[nodiscard]] bool was_copied() const { return was_copied_; }
  [[nodiscard]] Shape shape() const { return shape_; }
  [[nodiscard]] bool has_unit_last_stride() const { return strides_.back() == stride_unit_; }
  [[nodiscard]] Shape leading() const { return shape_.first(shape_.empty() ? 0 : shape_.size() - 1); }

 private:
  Array(std::string_view operation, std::string_view name, nb::object object, Library library, Access access);

  void read_numpy();
  void read_pytorch();
  void read_other();
  void take(const nb::dlpack::dltensor& tensor);
  void require_plain_values() const;
  [[nodiscard]] std::int64_t stride(std::size_t dimension) const;
  [[nodiscard]] std::optional<View> folded(std::size_t first_dimension = 0) const;

  std::string_view operation_, name_;
  nb::object object_;
  Library library_;
  Access access_;
  void* data_ = nullptr;
  DType type_ = DType::f32;
  nb::dlpack::device device_{nb::device::cpu::value, 0};
  Shape shape_, strides_;
  std::int64_t stride_unit_ = 1;  ///< NumPy counts bytes
  // What the shape, the strides or the data belong to, where that is not the object.
  nb::object interface_;
  nb::ndarray<nb::ro> imported_;
  nb::object copy_;
  bool was_copied_ = false;
  bool is_64_bit_ = false;
};

}  // namespace matmux::python
