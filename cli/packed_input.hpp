// A 4-bit layer of a safetensors file, as the weight of `matmux run`.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/tensor_file.hpp"
#include "matmux/matmux.hpp"

namespace matmux::cli {

/// Whether the tensor's name, type and siblings say that it holds packed codes.
bool holds_codes(const Tensor& tensor);

/// What a file's tensors may leave open.
struct PackedChoices {
  std::optional<std::int64_t> group;
  std::optional<std::int64_t> expert;  ///< of a stack
};

/// A checkpoint's numbers on the host, in the order that pack_codes() takes.
struct PackedInput {
  std::string name;
  std::string origin;  ///< such as "AWQ", for the summary
  Format format = Format::int4;
  std::int64_t n = 0, k = 0, group = 0;
  DType scale_type = DType::i8;
  std::string codes{}, scales{}, zeros{};
  float global_scale = 1;
  /// For GPTQ's act-order, the column of a that each k multiplies. It is empty where that is k itself.
  std::vector<std::int64_t> order{};

  /// Reads the tensors beside `codes`. There is no config to consult, so it refuses any form whose tensors
  /// could mean two things.
  static PackedInput read(const TensorPath& path, const Tensor& codes, const PackedChoices& choices);

  [[nodiscard]] PackedWeight upload(const Context& context) const;
};

}  // namespace matmux::cli
