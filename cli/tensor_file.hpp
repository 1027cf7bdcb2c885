// Tensors in users' files: NumPy's .npy, and safetensors.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "matmux/view.hpp"
#include "support/file.hpp"

namespace matmux::cli {

/// How a file stores its elements.
struct Encoding {
  enum class Kind { native, float64, e8m0, signed_integer, unsigned_integer, opaque };

  Kind kind = Kind::native;
  int bytes = 4;
  DType type = DType::f32;  ///< of Kind::native

  static Encoding of(DType native) { return {Kind::native, size_of(native), native}; }
};

/// As its file has it, but in this machine's byte order.
struct Tensor {
  std::string name;  ///< for messages
  std::vector<std::int64_t> shape;
  Encoding encoding;
  bool column_major = false;
  std::string bytes;
  std::vector<std::string> siblings;  ///< the other tensors in its file
  std::string key{};                  ///< its name in a safetensors file
};

/// "FILE", or "FILE.safetensors:NAME".
struct TensorPath {
  std::filesystem::path file;
  std::optional<std::string> tensor;

  static TensorPath parse(const std::string& text);
};

/// Tells the format from the contents.
Tensor read_tensor(const TensorPath& path);

/// Reads a tensor's data, once the header has given its shape and encoding.
void read_elements(Tensor& tensor, const InputFile& file, std::uint64_t offset, std::uint64_t stated_bytes,
                   bool big_endian);

/// "(2,3)".
std::string shape_text(const std::vector<std::int64_t>& shape);

bool is_npy(const InputFile& file);
Tensor read_npy(const InputFile& file);
/// `packed` is row-major, and f16, f32 or i32.
void write_npy(const std::filesystem::path& path, const ConstView& packed);

Tensor read_safetensors(const InputFile& file, const std::optional<std::string>& name);
std::vector<std::string> safetensors_names(const InputFile& file);
void write_safetensors(const std::filesystem::path& path, const std::string& name, const ConstView& packed);

inline std::string_view bytes_of(const ConstView& packed) {
  return {static_cast<const char*>(packed.data),
          static_cast<std::size_t>(packed.rows * packed.cols * size_of(packed.type))};
}

}  // namespace matmux::cli
