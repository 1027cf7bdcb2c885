#include "cli/input.hpp"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>

#include "support/fail.hpp"
#include "support/text.hpp"

namespace matmux::cli {
namespace {

using Kind = Encoding::Kind;

std::string describe(const Encoding& encoding) {
  switch (encoding.kind) {
    case Kind::native: return std::string(name_of(encoding.type));
    case Kind::float64: return "float64";
    case Kind::e8m0: return "e8m0";
    case Kind::signed_integer: return fmt::format("int{}", 8 * encoding.bytes);
    case Kind::unsigned_integer: return fmt::format("uint{}", 8 * encoding.bytes);
    case Kind::opaque: break;
  }
  return fmt::format("untyped {}-byte elements", encoding.bytes);
}

double wide_element(const char* element, const Encoding& encoding) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, element, encoding.bytes);
  if (encoding.kind == Kind::float64) return __builtin_bit_cast(double, bits);
  if (encoding.kind == Kind::e8m0) return bits == 255 ? NAN : std::ldexp(1.0, static_cast<int>(bits) - 127);
  if (encoding.kind == Kind::unsigned_integer) return static_cast<double>(bits);
  const int unused = 64 - 8 * encoding.bytes;
  return static_cast<double>(static_cast<std::int64_t>(bits << unused) >> unused);
}

/// Rewrites float64, E8M0 and integer elements as FP32.
void narrow(Tensor& tensor) {
  const std::size_t count = tensor.bytes.size() / tensor.encoding.bytes;
  std::string narrowed(count * sizeof(float), '\0');
  double largest = 0;
  for (std::size_t i = 0; i < count; ++i) {
    const double wide = wide_element(&tensor.bytes[i * tensor.encoding.bytes], tensor.encoding);
    const auto value = static_cast<float>(wide);
    if (std::isinf(value) && !std::isinf(wide))
      fail(ErrorKind::type, "{} holds {}, which is too large for f32", tensor.name, wide);
    std::memcpy(&narrowed[i * sizeof(float)], &value, sizeof(float));
    largest = std::max(largest, std::abs(wide));
  }
  if (tensor.encoding.kind == Kind::float64 && largest > 0 && largest < FLT_MIN)
    fail(ErrorKind::type, "{} holds nothing above {}, which is too small for f32", tensor.name, largest);
  tensor.bytes = std::move(narrowed);
  tensor.encoding = Encoding::of(DType::f32);
}

void make_native(Tensor& tensor, std::optional<DType> dtype) {
  const Encoding stored = tensor.encoding;
  if (stored.kind == Kind::native) return;
  if (stored.kind == Kind::opaque) {
    // Of the two-byte types only BF16 lacks a NumPy code.
    const DType type = stored.bytes == 2 ? DType::bf16 : dtype.value_or(DType::f32);
    if (size_of(type) != stored.bytes) {
      fail(ErrorKind::type, "{} holds {}, as NumPy saves FP8; say which with --dtype e4m3 or --dtype e5m2",
           tensor.name, describe(stored));
    }
    tensor.encoding = Encoding::of(type);
    return;
  }
  if (stored.kind == Kind::unsigned_integer && dtype && *dtype != DType::f32 &&
      size_of(*dtype) == stored.bytes) {
    fail(ErrorKind::type,
         "{0} is {1}, which could be numbers or the bits of {2}; save numbers as floats, or bits as "
         ".view('V{3}')",
         tensor.name, describe(stored), name_of(*dtype), stored.bytes);
  }
  if (stored.kind != Kind::float64 && !dtype) {
    fail(ErrorKind::type, "{} is {}, which matmux does not multiply; convert it with --dtype", tensor.name,
         describe(stored));
  }
  narrow(tensor);
}

/// Checkpoints store E8M0 exponents, and sometimes FP8 scales, as plain bytes.
void refuse_bytes_as_scales(const Tensor& tensor, std::string_view flag) {
  const Encoding& stored = tensor.encoding;
  if (stored.bytes != 1 || stored.kind == Kind::e8m0 || is_fp8(stored.type)) return;
  fail(ErrorKind::type,
       "{} {} is {}, which could be numbers, E8M0 exponents or the bits of FP8; save the scales as floats, "
       "or as "
       "F8_E8M0 in a safetensors file",
       flag, tensor.name, describe(stored));
}

void require_small_integers(const Tensor& tensor) {
  with_element_type(tensor.encoding.type, [&](auto element) {
    for (std::size_t at = 0; at < tensor.bytes.size(); at += sizeof element) {
      std::memcpy(&element, &tensor.bytes[at], sizeof element);
      if (const float value = to_float(element); to_float(from_float<Int8>(value)) != value) {
        fail(ErrorKind::type, "{} holds {}, but i8 takes whole numbers from -128 to 127; quantise it first",
             tensor.name, value);
      }
    }
  });
}

/// The power of two to divide by before converting. It is 1 where a plain conversion already has the largest
/// magnitude in the type's upper range; otherwise values would saturate, or be lost among the subnormals.
float fitting_scale(const Tensor& tensor, DType to) {
  const DType from = tensor.encoding.type;
  if (to == DType::i8 && from != to) require_small_integers(tensor);
  if (from == to || is_integer(to) || to == DType::f32 || to == DType::bf16) return 1;
  const float largest = with_element_type(from, [&](auto element) {
    float found = 0;
    for (std::size_t at = 0; at < tensor.bytes.size(); at += sizeof element) {
      std::memcpy(&element, &tensor.bytes[at], sizeof element);
      const float magnitude = std::abs(to_float(element));
      if (std::isinf(magnitude) && is_fp8(to))
        fail(ErrorKind::type, "{} holds an infinity, which would become finite in {}", tensor.name,
             name_of(to));
      if (std::isfinite(magnitude)) found = std::max(found, magnitude);
    }
    return found;
  });
  const float limit = to == DType::e4m3       ? to_float(E4m3{E4m3::largest})
                      : to == DType::e4m3fnuz ? to_float(E4m3Fnuz{E4m3Fnuz::largest})
                                              : to_float(E5m2{E5m2::largest});  // the others' is no lower
  if (largest == 0 || (largest >= 1 && largest <= limit)) return 1;
  return std::ldexp(1.0F, std::max(std::ilogb(largest) + 1 - std::ilogb(limit), -126));
}

}  // namespace

Input::Input(Tensor tensor, std::optional<DType> dtype)
    : tensor_(std::move(tensor)), stored_as_(describe(tensor_.encoding)) {
  const std::vector<std::int64_t>& shape = tensor_.shape;
  if (shape.size() != 2 || std::max(shape[0], shape[1]) > kMaxExtent) {
    fail(ErrorKind::argument, "{} must be a matrix, 2-D with sides up to {}, but its shape is {}",
         tensor_.name, kMaxExtent, shape_text(shape));
  }
  make_native(tensor_, dtype);
  type_ = dtype.value_or(tensor_.encoding.type);
  scale_ = fitting_scale(tensor_, type_);
}

ConstView Input::view() const {
  const std::int64_t rows = tensor_.shape[0];
  const std::int64_t cols = tensor_.shape[1];
  if (tensor_.column_major)
    return ConstView{tensor_.bytes.data(), tensor_.encoding.type, cols, rows}.transposed();
  return {tensor_.bytes.data(), tensor_.encoding.type, rows, cols};
}

void Input::reorder_columns(const std::vector<std::int64_t>& order) {
  const ConstView from = view();
  std::string reordered;
  for (std::int64_t row = 0; row < from.rows; ++row) {
    for (const std::int64_t col : order)
      reordered.append(static_cast<const char*>(from.address(row, col)), size_of(from.type));
  }
  tensor_.bytes = std::move(reordered);
  tensor_.column_major = false;
}

std::string Input::remark() const {
  if (stored_as_ == name_of(type_)) return {};
  const std::string scaled = scale_ == 1 ? "" : fmt::format(" with scale 2^{}", std::ilogb(scale_));
  return fmt::format("{} read as {}{}", stored_as_, type_ == DType::f32 ? "FP32" : name_of(type_), scaled);
}

Input::OnDevice Input::upload(const Context& context, bool transposed) const {
  const ConstView source = transposed ? view().transposed() : view();
  const std::int64_t size = size_of(type_);
  const std::int64_t pitch = round_up(source.cols, 16 / size);
  const auto bytes = static_cast<std::size_t>(source.rows * pitch * size);
  OnDevice copy{context.allocate(bytes), {nullptr, type_, source.rows, source.cols, pitch}};
  copy.lines.data = copy.memory.get();

  if (source.type == type_ && source.col_stride == 1 && source.row_stride == pitch && pitch == source.cols) {
    context.upload(copy.lines.data, source.data, bytes);
  } else {
    std::vector<std::byte> staged(bytes);
    convert({staged.data(), type_, source.rows, source.cols, pitch}, source, 1 / scale_);
    context.upload(copy.lines.data, staged.data(), bytes);
  }
  return copy;
}

Extra Extra::read(const std::string& text, std::string_view flag, bool may_be_number) {
  Extra extra{std::string(flag), {}, {}};
  if (const std::optional<double> number = may_be_number ? parse_number<double>(trim(text)) : std::nullopt) {
    if (*number != 0 && std::abs(*number) < FLT_MIN)
      fail(ErrorKind::argument, "{} is {}, which is too small for f32", flag, *number);
    extra.values = {static_cast<float>(*number)};
  } else {
    const TensorPath path = TensorPath::parse(text);
    if (std::error_code error; may_be_number && !std::filesystem::exists(path.file, error)) {
      fail(ErrorKind::argument, "{} must be a number such as 0.5, or a file, but it is '{}'", flag, text);
    }
    Tensor tensor = read_tensor(path);
    if (may_be_number) refuse_bytes_as_scales(tensor, flag);
    make_native(tensor, DType::f32);
    extra = {fmt::format("{} {}", flag, tensor.name), tensor.shape,
             std::vector<float>(tensor.bytes.size() / tensor.encoding.bytes)};
    const ConstView shaped = extra.matrix(false);
    const ConstView stored{tensor.bytes.data(),
                           tensor.encoding.type,
                           shaped.rows,
                           shaped.cols,
                           tensor.column_major ? 1 : shaped.cols,
                           tensor.column_major ? shaped.rows : 1};
    convert(matmux::view(extra.values.data(), shaped.rows, shaped.cols), stored);
  }
  const auto odd = std::find_if(extra.values.begin(), extra.values.end(),
                                [](float value) { return !std::isfinite(value); });
  if (may_be_number && odd != extra.values.end())
    fail(ErrorKind::argument, "{} must be finite in FP32, but it holds {}", extra.name, *odd);
  return extra;
}

ConstView Extra::matrix(bool vector_is_column) const {
  std::vector<std::int64_t> sides = shape;
  // [N/128, 1, K/128, 1] is a grid of blocks even where one of those is 1.
  if (sides.size() == 4 && sides[1] == 1 && sides[3] == 1) sides = {sides[0], sides[2]};
  if (sides.size() > 2) std::erase(sides, 1);
  if (sides.size() > 2)
    fail(ErrorKind::argument, "{} must have at most two axes, but its shape is {}", name, shape_text(shape));
  if (sides.size() == 2) return matmux::view(values.data(), sides[0], sides[1]);
  const ConstView row = matmux::view(values.data(), 1, std::ssize(values));
  return vector_is_column ? row.transposed() : row;
}

}  // namespace matmux::cli
