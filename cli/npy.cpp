// The .npy format, versions 1 to 3: a magic string, a Python dictionary, and the elements.
#include <cstring>

#include "cli/tensor_file.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace matmux::cli {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr std::uint32_t kLargestHeader = 1 << 20;
constexpr std::size_t kMostDimensions = 64;

/// The three values of a header such as {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }.
class Dictionary {
 public:
  Dictionary(std::string text, std::string file) : text_(std::move(text)), file_(std::move(file)) {
    std::replace(text_.begin(), text_.end(), '"', '\'');
  }

  [[nodiscard]] std::string_view descr() const {
    if (value("descr").starts_with('['))
      fail(ErrorKind::type, "{} holds a structured array, not numbers", file_);
    return enclosed("descr", '\'', '\'');
  }

  [[nodiscard]] bool fortran_order() const {
    const std::string_view text = value("fortran_order");
    if (!text.starts_with("True") && !text.starts_with("False")) malformed("fortran_order");
    return text.starts_with("True");
  }

  [[nodiscard]] std::vector<std::int64_t> shape() const {
    std::vector<std::string_view> parts = split(enclosed("shape", '(', ')'), ',');
    if (trim(parts.back()).empty()) parts.pop_back();
    if (parts.size() > kMostDimensions) malformed("shape");
    std::vector<std::int64_t> extents;
    for (const std::string_view part : parts) {
      const auto extent =
          parse_number<std::int64_t>(trim(part.substr(0, part.find('L'))));  // Python 2 wrote 3L
      if (!extent) malformed("shape");
      extents.push_back(*extent);
    }
    return extents;
  }

 private:
  [[noreturn]] void malformed(std::string_view key) const {
    fail(ErrorKind::file, "{}: the .npy header has no valid '{}'", file_, key);
  }

  /// From the key's value to the end of the header.
  [[nodiscard]] std::string_view value(std::string_view key) const {
    const std::size_t colon = text_.find(':', text_.find(fmt::format("'{}'", key)));
    if (colon == std::string::npos) malformed(key);
    return trim(std::string_view(text_).substr(colon + 1));
  }

  [[nodiscard]] std::string_view enclosed(std::string_view key, char open, char close) const {
    const std::string_view text = value(key);
    const std::size_t end = text.find(close, 1);
    if (!text.starts_with(open) || end == std::string_view::npos) malformed(key);
    return text.substr(1, end - 1);
  }

  std::string text_;
  std::string file_;
};

/// `code` is a descr without its byte order, such as "f4".
std::optional<Encoding> encoding_of(std::string_view code) {
  using Kind = Encoding::Kind;
  if (code == "f2") return Encoding::of(DType::f16);
  if (code == "f4") return Encoding::of(DType::f32);
  if (code == "f8") return Encoding{Kind::float64, 8};
  if (code == "i1") return Encoding::of(DType::i8);
  // NumPy has no codes for FP8 and BF16. ml_dtypes writes these.
  if (code == "f1") return Encoding::of(DType::e5m2);
  if (code == "V1" || code == "V2") return Encoding{Kind::opaque, code[1] - '0'};
  if (code.size() == 2 && std::strchr("iu", code[0]) != nullptr &&
      std::string_view("1248").contains(code[1])) {
    return Encoding{code[0] == 'i' ? Kind::signed_integer : Kind::unsigned_integer, code[1] - '0'};
  }
  return std::nullopt;
}

}  // namespace

bool is_npy(const InputFile& file) {
  return kMagic.starts_with(
      file.read(0, std::min<std::uint64_t>(file.size(), kMagic.size()), "the magic string"));
}

Tensor read_npy(const InputFile& file) {
  const int version = static_cast<unsigned char>(file.read(kMagic.size(), 2, "the .npy version")[0]);
  if (version < 1 || version > 3)
    fail(ErrorKind::file, "{}: .npy versions 1 to 3 are known, but it is {}", file.name(), version);
  const std::string length_bytes = file.read(kMagic.size() + 2, version == 1 ? 2 : 4, "the header's length");
  std::uint32_t length = 0;
  std::memcpy(&length, length_bytes.data(), length_bytes.size());
  if (length > kLargestHeader) {
    fail(ErrorKind::file, "{}: a .npy header may have {} bytes, but it claims {}", file.name(),
         kLargestHeader, length);
  }
  const std::uint64_t header_offset = kMagic.size() + 2 + length_bytes.size();
  const Dictionary header(file.read(header_offset, length, "the header"), file.name());

  const std::string_view descr = header.descr();
  const std::optional<Encoding> encoding =
      encoding_of(descr.substr(descr.find_first_of("<>|=") == 0 ? 1 : 0));
  if (!encoding)
    fail(ErrorKind::type, "{}: NumPy type '{:.20}' is not a real number type that matmux reads", file.name(),
         descr);

  Tensor tensor{.name = file.name(),
                .shape = header.shape(),
                .encoding = *encoding,
                .column_major = header.fortran_order(),
                .bytes = {},
                .siblings = {}};
  const std::uint64_t offset = header_offset + length;
  read_elements(tensor, file, offset, file.size() - offset, descr.starts_with('>'));
  return tensor;
}

void write_npy(const std::filesystem::path& path, const ConstView& packed) {
  constexpr std::size_t preamble = kMagic.size() + 4;
  std::string header =
      fmt::format("{{'descr': '<{}{}', 'fortran_order': False, 'shape': ({}, {}), }}",
                  packed.type == DType::i32 ? 'i' : 'f', size_of(packed.type), packed.rows, packed.cols);
  header.resize(round_up(preamble + header.size() + 1, 64U) - preamble, ' ');
  header.back() = '\n';
  const char version_and_length[] = {1, 0, static_cast<char>(header.size() % 256),
                                     static_cast<char>(header.size() / 256)};
  write_atomically(path, {kMagic, {version_and_length, 4}, header, bytes_of(packed)}, Keep::as_document);
}

}  // namespace matmux::cli
