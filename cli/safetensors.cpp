// The safetensors format: the length of a JSON header, the header, and the tensors' elements.
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "cli/tensor_file.hpp"
#include "support/fail.hpp"

namespace matmux::cli {
namespace {

using Json = nlohmann::json;
using Kind = Encoding::Kind;

constexpr std::uint64_t kLengthBytes = 8;
constexpr std::uint64_t kLargestHeader = 100'000'000;  // the format's own limit
constexpr int kDeepestNesting = 16;
constexpr std::size_t kMostDimensions = 64;
constexpr std::size_t kNamesShown = 12;

const std::pair<std::string_view, Encoding> kEncodings[] = {
    {"F8_E4M3", Encoding::of(DType::e4m3)},
    {"F8_E5M2", Encoding::of(DType::e5m2)},
    {"F8_E4M3FNUZ", Encoding::of(DType::e4m3fnuz)},
    {"F8_E5M2FNUZ", Encoding::of(DType::e5m2fnuz)},
    {"BF16", Encoding::of(DType::bf16)},
    {"F16", Encoding::of(DType::f16)},
    {"F32", Encoding::of(DType::f32)},
    {"F64", {Kind::float64, 8}},
    {"F8_E8M0", {Kind::e8m0, 1}},
    {"I8", Encoding::of(DType::i8)},
    {"I16", {Kind::signed_integer, 2}},
    {"I32", {Kind::signed_integer, 4, DType::i32}},
    {"I64", {Kind::signed_integer, 8}},
    {"U8", {Kind::unsigned_integer, 1}},
    {"U16", {Kind::unsigned_integer, 2}},
    {"U32", {Kind::unsigned_integer, 4}},
    {"U64", {Kind::unsigned_integer, 8}},
};

bool nests_too_deeply(std::string_view json) {
  int depth = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < json.size() && depth <= kDeepestNesting; ++i) {
    if (json[i] == '"') in_string = !in_string;
    if (in_string) {
      i += json[i] == '\\' ? 1 : 0;
    } else {
      depth += static_cast<int>(json[i] == '[' || json[i] == '{') -
               static_cast<int>(json[i] == ']' || json[i] == '}');
    }
  }
  return depth > kDeepestNesting;
}

struct Header {
  Json tensors;
  std::uint64_t data_offset;

  [[nodiscard]] std::vector<std::string> names() const {
    std::vector<std::string> all;
    for (const auto& item : tensors.items()) all.push_back(item.key());
    return all;
  }
};

Header read_header(const InputFile& file) {
  if (file.size() <= kLengthBytes || file.read(kLengthBytes, 1, "the header") != "{") {
    fail(ErrorKind::file, "{} is neither a .npy nor a safetensors file, or is truncated before its header",
         file.name());
  }
  std::uint64_t length = 0;
  std::memcpy(&length, file.read(0, kLengthBytes, "the header's length").data(), kLengthBytes);
  if (length > kLargestHeader) {
    fail(ErrorKind::file, "{}: a safetensors header may have {} bytes, but it claims {}", file.name(),
         kLargestHeader, length);
  }
  const std::string text = file.read(kLengthBytes, length, "the header");
  if (nests_too_deeply(text))
    fail(ErrorKind::file, "{}: the header nests more than {} deep", file.name(), kDeepestNesting);
  try {
    Header header{Json::parse(text), kLengthBytes + length};
    header.tensors.erase("__metadata__");
    return header;
  } catch (const Json::exception& error) {
    fail(ErrorKind::file, "{}: the header is not valid JSON: {:.200}", file.name(), error.what());
  }
}

/// The names that share most of their start with `wanted`.
std::string suggest(std::vector<std::string> names, const std::string& wanted) {
  const auto shared = [&](const std::string& name) {
    return std::mismatch(name.begin(), name.end(), wanted.begin(), wanted.end()).first - name.begin();
  };
  std::stable_sort(names.begin(), names.end(),
                   [&](const auto& x, const auto& y) { return shared(x) > shared(y); });
  const std::size_t total = names.size();
  names.resize(std::min(total, kNamesShown));
  return fmt::format("it holds {}: {}{}", total, fmt::join(names, ", "), total > kNamesShown ? ", ..." : "");
}

std::vector<std::int64_t> whole_numbers(const Json& entry, const char* key, const std::string& name) {
  const auto is_whole = [](const Json& n) {
    return n.is_number_unsigned() && n.get<std::uint64_t>() <= INT64_MAX;
  };
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array() || list->size() > kMostDimensions ||
      !std::all_of(list->begin(), list->end(), is_whole)) {
    fail(ErrorKind::file, "{}: the header's {} is not a short list of whole numbers", name, key);
  }
  return list->get<std::vector<std::int64_t>>();
}

Encoding encoding_of(const Json& entry, const std::string& name) {
  const auto dtype = entry.find("dtype");
  if (dtype == entry.end() || !dtype->is_string())
    fail(ErrorKind::file, "{}: the header gives no dtype", name);
  for (const auto& [code, encoding] : kEncodings) {
    if (dtype->get<std::string>() == code) return encoding;
  }
  fail(ErrorKind::type, "{}: type {:.20} is not one that matmux reads", name, dtype->get<std::string>());
}

}  // namespace

std::vector<std::string> safetensors_names(const InputFile& file) { return read_header(file).names(); }

Tensor read_safetensors(const InputFile& file, const std::optional<std::string>& name) {
  const Header header = read_header(file);
  std::vector<std::string> names = header.names();
  if (!name && names.size() != 1) {
    fail(ErrorKind::file, "{0}: name a tensor, as in {0}:NAME; {1}", file.name(), suggest(names, ""));
  }
  const std::string key = name ? *name : names.front();
  if (!header.tensors.contains(key))
    fail(ErrorKind::file, "{} has no tensor '{}'; {}", file.name(), key, suggest(names, key));
  std::erase(names, key);

  const Json& entry = header.tensors[key];
  Tensor tensor;
  tensor.name = fmt::format("{}:{}", file.name(), key);
  tensor.key = key;
  tensor.encoding = encoding_of(entry, tensor.name);
  tensor.shape = whole_numbers(entry, "shape", tensor.name);
  tensor.siblings = std::move(names);
  const std::vector<std::int64_t> range = whole_numbers(entry, "data_offsets", tensor.name);
  if (range.size() != 2 || range[0] > range[1]) {
    fail(ErrorKind::file, "{}: the header's data_offsets {} are not a range", tensor.name, shape_text(range));
  }
  read_elements(tensor, file, header.data_offset + range[0], range[1] - range[0], false);
  return tensor;
}

void write_safetensors(const std::filesystem::path& path, const std::string& name, const ConstView& packed) {
  const auto* code = std::find_if(std::begin(kEncodings), std::end(kEncodings),
                                  [&](const auto& known) { return known.second.type == packed.type; });
  const std::string_view data = bytes_of(packed);
  const Json entry = {
      {"dtype", code->first}, {"shape", {packed.rows, packed.cols}}, {"data_offsets", {0, data.size()}}};
  std::string header = Json{{name, entry}}.dump();
  header.resize(round_up(header.size(), kLengthBytes), ' ');
  const std::uint64_t length = header.size();
  write_atomically(path, {{reinterpret_cast<const char*>(&length), kLengthBytes}, header, data},
                   Keep::as_document);
}

}  // namespace matmux::cli
