#include "cli/tensor_file.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>

#include "support/fail.hpp"
#include "support/text.hpp"

namespace matmux::cli {

static_assert(std::endian::native == std::endian::little,
              "both formats are written from memory as little-endian");

TensorPath TensorPath::parse(const std::string& text) {
  std::error_code error;
  if (std::filesystem::exists(text, error)) return {text, std::nullopt};
  // Paths and tensor names may both hold colons, so the extension marks the place.
  constexpr std::string_view marker = ".safetensors:";
  if (const std::size_t at = lowercase(text).find(marker); at != std::string::npos) {
    return {text.substr(0, at + marker.size() - 1), text.substr(at + marker.size())};
  }
  const std::size_t colon = text.rfind(':');
  if (colon != std::string::npos && std::filesystem::is_regular_file(text.substr(0, colon), error)) {
    return {text.substr(0, colon), text.substr(colon + 1)};
  }
  return {text, std::nullopt};
}

Tensor read_tensor(const TensorPath& path) {
  const InputFile file(path.file);
  if (file.size() == 0) fail(ErrorKind::file, "{} is empty", file.name());
  const std::string start = file.read(0, std::min<std::uint64_t>(file.size(), 32), "the start");
  if (start.starts_with("PK\x03\x04")) {
    fail(ErrorKind::file,
         "{} is a zip archive, as .npz and .pt files are; save the tensor as .npy or .safetensors",
         file.name());
  }
  if (start.starts_with("version https://git-lfs")) {
    fail(ErrorKind::file, "{} is a Git LFS pointer, not the file itself; run `git lfs pull`", file.name());
  }
  if (!is_npy(file)) return read_safetensors(file, path.tensor);
  if (path.tensor)
    fail(ErrorKind::file, "{} is a .npy file, which has no tensor named '{}'", file.name(), *path.tensor);
  return read_npy(file);
}

void read_elements(Tensor& tensor, const InputFile& file, std::uint64_t offset, std::uint64_t stated_bytes,
                   bool big_endian) {
  const bool is_empty = std::ranges::contains(tensor.shape, 0);
  std::uint64_t needed = is_empty ? 0 : tensor.encoding.bytes;
  for (const std::int64_t extent : tensor.shape) {
    if (extent < 0 || __builtin_mul_overflow(needed, extent, &needed)) {
      fail(ErrorKind::file, "{}: the header's shape {} is impossible", tensor.name, shape_text(tensor.shape));
    }
  }
  if (needed != stated_bytes) {
    fail(ErrorKind::file, "{} {}: shape {} of {}-byte elements needs {} bytes of data, but there are {}",
         tensor.name,
         needed > stated_bytes ? "is truncated, or its header is wrong" : "holds more than its header says",
         shape_text(tensor.shape), tensor.encoding.bytes, needed, stated_bytes);
  }
  tensor.bytes = file.read(offset, needed, "the tensor");
  if (!big_endian) return;
  for (auto element = tensor.bytes.begin(); element != tensor.bytes.end(); element += tensor.encoding.bytes) {
    std::reverse(element, element + tensor.encoding.bytes);
  }
}

std::string shape_text(const std::vector<std::int64_t>& shape) {
  return fmt::format("({})", fmt::join(shape, ","));
}

}  // namespace matmux::cli
