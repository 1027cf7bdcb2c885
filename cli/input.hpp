// From a tensor in a file to an operand on the device.
#pragma once

#include <optional>
#include <string>

#include "cli/tensor_file.hpp"
#include "matmux/matmux.hpp"

namespace matmux::cli {

/// A matrix on the host, in one of the library's types.
class Input {
 public:
  /// `dtype` is the type that the user asked for. It also says what the bytes of an untyped .npy file are.
  Input(Tensor tensor, std::optional<DType> dtype);

  [[nodiscard]] const Tensor& tensor() const { return tensor_; }
  [[nodiscard]] ConstView view() const;
  [[nodiscard]] DType type() const { return type_; }

  /// What was done to the values, if anything, for the summary.
  [[nodiscard]] std::string remark() const;

  /// A power of two that the values were divided by, to fit the type. It belongs in the product's scale.
  [[nodiscard]] float scale() const { return scale_; }

  /// Makes column `order[k]` the kth.
  void reorder_columns(const std::vector<std::int64_t>& order);

  struct OnDevice {
    Buffer memory;
    View lines;
  };

  /// Uploads the matrix, or its transpose, in rows aligned for the fastest kernels.
  [[nodiscard]] OnDevice upload(const Context& context, bool transposed) const;

 private:
  Tensor tensor_;
  DType type_;
  std::string stored_as_;
  float scale_ = 1;
};

/// A scale, bias or residual on the host, as a packed FP32 matrix, which holds every narrower type exactly.
struct Extra {
  std::string name;
  std::vector<std::int64_t> shape;
  std::vector<float> values;

  /// From a file, or if `may_be_number` from a number too. Such values are scales, and must be finite.
  static Extra read(const std::string& text, std::string_view flag, bool may_be_number);

  /// A vector becomes a column or a row. Axes of extent 1 beyond two are dropped, as some checkpoints have
  /// them.
  [[nodiscard]] ConstView matrix(bool vector_is_column) const;
};

}  // namespace matmux::cli
