#include "cli/packed_input.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>

#include "support/fail.hpp"

namespace matmux::cli {
namespace {

using std::int64_t;
using Shape = std::vector<int64_t>;
using Kind = Encoding::Kind;

/// Tensors of a layer that do not change what its weight is.
constexpr std::string_view kUnrelated[] = {"bias",         "input_scale", "input_global_scale",
                                           "output_scale", "k_scale",     "v_scale"};

bool is_bytes(const Tensor& tensor) {
  return tensor.encoding.kind == Kind::unsigned_integer && tensor.encoding.bytes == 1;
}
bool is_words(const Tensor& tensor) { return tensor.encoding.type == DType::i32; }
bool has_type(const Tensor& tensor, DType type) {
  return tensor.encoding.kind == Kind::native && tensor.encoding.type == type;
}

template <class T>
T element_of(const Tensor& tensor, int64_t index) {
  T value{};
  std::memcpy(&value, &tensor.bytes[index * sizeof(T)], sizeof(T));
  return value;
}

/// Nibble `j` of the 32-bit word at (row, col), from the lowest.
int nibble_of(const Tensor& words, int64_t row, int64_t col, int64_t j) {
  return int(element_of<u32>(words, row * words.shape[1] + col) >> 4 * j & 15);
}

/// The tensors of one layer, whose names share a prefix.
class Layer {
 public:
  Layer(const TensorPath& path, const Tensor& codes, std::string_view suffix)
      : file_(path.file), codes_(codes), prefix_(codes.key.substr(0, codes.key.size() - suffix.size())) {
    for (const std::string& sibling : codes.siblings) {
      if (sibling.starts_with(prefix_) && sibling.find('.', prefix_.size()) == std::string::npos)
        unread_.push_back(sibling.substr(prefix_.size()));
    }
  }

  [[nodiscard]] bool has(std::string_view suffix) const { return std::ranges::count(unread_, suffix) > 0; }

  Tensor take(const std::string& suffix) {
    if (!has(suffix)) refuse(fmt::format("it needs {}{}, which the file does not hold", prefix_, suffix));
    std::erase(unread_, suffix);
    return read_tensor({file_, prefix_ + suffix});
  }

  void require_shape(const Tensor& tensor, const Shape& shape) const {
    if (tensor.shape != shape)
      refuse(fmt::format("{} should then be {}, but it is {}", tensor.key, shape_text(shape),
                         shape_text(tensor.shape)));
  }

  void require_matrix(const Tensor& tensor) const {
    if (tensor.shape.size() != 2 || tensor.bytes.empty())
      refuse(fmt::format("{} must be a matrix with elements, but it is {}", tensor.key,
                         shape_text(tensor.shape)));
  }

  void require_words(const Tensor& tensor, const Shape& shape) const {
    if (!is_words(tensor)) refuse(fmt::format("{} must be int32", tensor.key));
    require_shape(tensor, shape);
  }

  void require_nothing_else() const {
    for (const std::string& suffix : unread_) {
      if (std::ranges::count(kUnrelated, suffix) == 0)
        refuse(fmt::format("the layer also has {}{}, which matmux cannot apply", prefix_, suffix));
    }
  }

  [[noreturn]] void refuse(std::string_view why) const {
    fail(ErrorKind::type, "cannot read {} as 4-bit codes: {}", codes_.name, why);
  }

 private:
  std::filesystem::path file_;
  const Tensor& codes_;
  std::string prefix_;
  std::vector<std::string> unread_;
};

/// The last group may be partial, so the number of scales alone need not fix their size.
int64_t group_for(const Layer& layer, int64_t k, int64_t groups, std::optional<int64_t> given) {
  if (given && (*given < 1 || ceil_div(k, std::min(*given, k)) != groups))
    layer.refuse(fmt::format("K = {} has {} scales, which does not fit --group {}", k, groups, *given));
  if (given || groups == 1) return given.value_or(k);
  const auto power_of_two = int64_t(std::bit_ceil(std::uint64_t(ceil_div(k, groups))));
  const bool power_fits = ceil_div(k, power_of_two) == groups;
  const bool divisor_fits = k % groups == 0 && k / groups % 32 == 0;
  if (power_fits == divisor_fits && k != groups * power_of_two)
    layer.refuse(fmt::format("K = {} with {} scales leaves the size of a group open; give it with --group", k,
                             groups));
  return power_fits ? power_of_two : k / groups;
}

/// Fills in an INT4 weight from functions of (n, k) and of (n, group). `scales` is (N, groups), or its
/// transpose.
void fill_int4(PackedInput& weight, const Layer& layer, const Tensor& scales, bool is_transposed,
               const std::function<int(int64_t, int64_t)>& code,
               const std::function<int(int64_t, int64_t)>& zero) {
  if (!has_type(scales, DType::bf16) && !has_type(scales, DType::f16) && !has_type(scales, DType::f32))
    layer.refuse(fmt::format("{} must be BF16, FP16 or FP32", scales.key));
  if (weight.k % 2 != 0) layer.refuse(fmt::format("K must be even, but it is {}", weight.k));
  weight.scale_type = scales.encoding.type;
  const int64_t groups = scales.shape[is_transposed ? 0 : 1], size = scales.encoding.bytes;
  for (int64_t n = 0; n < weight.n; ++n) {
    for (int64_t k = 0; k < weight.k; k += 2) weight.codes += char(code(n, k) | code(n, k + 1) << 4);
    for (int64_t group = 0; group < groups; ++group) {
      weight.scales.append(scales.bytes, (is_transposed ? group * weight.n + n : n * groups + group) * size,
                           size);
      if (zero) weight.zeros += char(zero(n, group));
    }
  }
}

PackedInput read_compressed_integers(Layer& layer, const Tensor& codes, std::optional<int64_t> group) {
  const Tensor scales = layer.take("weight_scale"), shape = layer.take("weight_shape");
  if (shape.shape != Shape{2} || shape.encoding.kind != Kind::signed_integer || shape.encoding.bytes < 4)
    layer.refuse("weight_shape must hold N and K");
  const auto extent = [&](int i) {
    return shape.encoding.bytes == 8 ? element_of<int64_t>(shape, i) : element_of<int>(shape, i);
  };
  PackedInput weight{.name = codes.name, .origin = "compressed-tensors", .n = extent(0), .k = extent(1)};
  if (weight.k < 1 || weight.k > kMaxExtent || codes.shape != Shape{weight.n, ceil_div(weight.k, 8)})
    layer.refuse(fmt::format("its shape {} is not that of ({},{}) in 4 bits; other widths are not read",
                             shape_text(codes.shape), weight.n, weight.k));
  layer.require_matrix(scales);
  const int64_t groups = scales.shape[1];
  layer.require_shape(scales, {weight.n, groups});
  weight.group = group_for(layer, weight.k, groups, group);
  std::function<int(int64_t, int64_t)> zero;
  if (layer.has("weight_zero_point")) {
    Tensor zeros = layer.take("weight_zero_point");
    layer.require_words(zeros, {ceil_div(weight.n, 8), groups});
    zero = [zeros = std::move(zeros)](int64_t n, int64_t at) { return nibble_of(zeros, n / 8, at, n % 8); };
  }
  fill_int4(
      weight, layer, scales, false, [&](int64_t n, int64_t k) { return nibble_of(codes, n, k / 8, k % 8); },
      zero);
  return weight;
}

/// Sorts k by GPTQ's g_idx, which must make whole groups of it.
void read_order(PackedInput& weight, Layer& layer, int64_t groups) {
  const Tensor index = layer.take("g_idx");
  layer.require_words(index, {weight.k});
  const auto group_of = [&](int64_t k) { return element_of<int>(index, k); };
  weight.order.resize(weight.k);
  std::ranges::iota(weight.order, 0);
  std::ranges::stable_sort(weight.order, {}, group_of);
  weight.group = std::ranges::count(weight.order, 0, group_of);
  for (int64_t k = 0; k < weight.k; ++k) {
    if (weight.group == 0 || ceil_div(weight.k, weight.group) != groups ||
        group_of(weight.order[k]) != k / weight.group)
      layer.refuse(fmt::format("g_idx does not make {} groups of one size", groups));
  }
  if (std::ranges::is_sorted(weight.order)) weight.order.clear();
}

/// GPTQ and AWQ use the same names, but pack their codes along different axes.
PackedInput read_qweight(Layer& layer, const Tensor& codes, std::optional<int64_t> group) {
  const Tensor scales = layer.take("scales"), zeros = layer.take("qzeros");
  layer.require_matrix(scales);
  const int64_t groups = scales.shape[0], n = scales.shape[1];
  const bool is_awq = 8 * codes.shape[1] == n;
  if (!is_words(codes) || !is_words(zeros) || zeros.shape != Shape{groups, ceil_div(n, 8)} ||
      (!is_awq && codes.shape[1] != n))
    layer.refuse("its tensors are neither 4-bit GPTQ nor AWQ's gemm layout");
  PackedInput weight{
      .name = codes.name, .origin = is_awq ? "AWQ" : "GPTQ", .n = n, .k = codes.shape[0] * (is_awq ? 1 : 8)};
  if (!is_awq && layer.has("g_idx")) read_order(weight, layer, groups);
  if (weight.group == 0) weight.group = group_for(layer, weight.k, groups, group);
  if (is_awq) {
    // A word's nibbles hold its columns in the order 0, 2, 4, 6, 1, 3, 5, 7.
    const auto from = [](const Tensor& words) {
      return [&words](int64_t line, int64_t row) {
        return nibble_of(words, row, line / 8, line % 8 / 2 + line % 2 * 4);
      };
    };
    fill_int4(weight, layer, scales, true, from(codes), from(zeros));
    return weight;
  }
  // Version 1 stores each zero point less one, and version 2 as it is. A symmetric layer's are 8 in both.
  const int stored = nibble_of(zeros, 0, 0, 0);
  for (int64_t i = 0; i < groups * n; ++i) {
    if ((stored != 7 && stored != 8) || nibble_of(zeros, i / n, i % n / 8, i % n % 8) != stored)
      layer.refuse(
          "it is asymmetric GPTQ, and only the model's config says whether its zero points are of version 1 "
          "or 2; read it with Linear.from_checkpoint in Python");
  }
  const auto code = [&](int64_t line, int64_t k) {
    const int64_t stored_k = weight.order.empty() ? k : weight.order[k];
    return nibble_of(codes, stored_k / 8, line, stored_k % 8);
  };
  fill_int4(weight, layer, scales, true, code, {});
  return weight;
}

float global_scale_of(const Layer& layer, const Tensor& tensor) {
  if (!has_type(tensor, DType::f32) || tensor.bytes.size() != sizeof(float) ||
      !std::isnormal(element_of<float>(tensor, 0)))
    layer.refuse(fmt::format("{} must be one finite FP32 number, and not zero", tensor.key));
  return element_of<float>(tensor, 0);
}

/// MXFP4 or NVFP4, as (N, K/2) bytes.
PackedInput read_floats(Layer& layer, const Tensor& codes, const Tensor& scales, std::string origin) {
  PackedInput weight{.name = codes.name,
                     .origin = std::move(origin),
                     .n = codes.shape[0],
                     .k = 2 * codes.shape[1],
                     .codes = codes.bytes,
                     .scales = scales.bytes};
  if (has_type(scales, DType::e4m3)) {
    weight.format = Format::nvfp4;
    weight.scale_type = DType::e4m3;
    // compressed-tensors divides by its global scale, and ModelOpt multiplies.
    weight.global_scale = layer.has("weight_global_scale")
                              ? 1 / global_scale_of(layer, layer.take("weight_global_scale"))
                              : global_scale_of(layer, layer.take("weight_scale_2"));
  } else if (is_bytes(scales) || scales.encoding.kind == Kind::e8m0) {
    weight.format = Format::mxfp4;
  } else {
    layer.refuse(
        fmt::format("{} is neither E4M3, as NVFP4's scales are, nor E8M0, as MXFP4's are", scales.key));
  }
  weight.group = packing_of(weight.format).scale_depth;
  layer.require_shape(scales, {weight.n, ceil_div(weight.k, weight.group)});
  return weight;
}

/// gpt-oss stacks its experts, as (E, N, K/32, 16) bytes with scales of (E, N, K/32).
PackedInput read_blocks(Layer& layer, Tensor codes, std::optional<int64_t> expert) {
  if (!is_bytes(codes) || codes.shape.size() != 4 || codes.shape[3] != 16 || codes.bytes.empty())
    layer.refuse(
        fmt::format("it should be uint8 of (E,N,K/32,16), but its shape is {}", shape_text(codes.shape)));
  Tensor scales = layer.take("scales");
  const int64_t experts = codes.shape[0];
  layer.require_shape(scales, {experts, codes.shape[1], codes.shape[2]});
  if (!expert || *expert < 0 || *expert >= experts)
    layer.refuse(
        fmt::format("it holds {} experts; choose one with --expert, from 0 to {}", experts, experts - 1));
  for (Tensor* stack : {&codes, &scales}) {
    const int64_t bytes = std::ssize(stack->bytes) / experts;
    stack->bytes = stack->bytes.substr(*expert * bytes, bytes);
    stack->shape = {stack->shape[1], stack->shape[2] * (stack == &codes ? 16 : 1)};
  }
  return read_floats(layer, codes, scales, "gpt-oss");
}

/// The part of a tensor's name that says what it is in its layer. Empty if that is not codes.
std::string_view suffix_of(const Tensor& tensor) {
  const auto is = [&](std::string_view suffix) {
    return tensor.key == suffix || tensor.key.ends_with(fmt::format(".{}", suffix));
  };
  if (is("weight_packed")) return "weight_packed";
  if (is("qweight")) return "qweight";
  if (is_bytes(tensor) && tensor.key.ends_with("_blocks")) return "blocks";
  return is_bytes(tensor) && is("weight") && std::ranges::count(tensor.siblings, tensor.key + "_scale") > 0
             ? "weight"
             : "";
}

}  // namespace

bool holds_codes(const Tensor& tensor) { return !suffix_of(tensor).empty(); }

PackedInput PackedInput::read(const TensorPath& path, const Tensor& codes, const PackedChoices& choices) {
  const std::string_view suffix = suffix_of(codes);
  Layer layer(path, codes, suffix);
  PackedInput weight;
  if (suffix == "blocks") {
    weight = read_blocks(layer, codes, choices.expert);
  } else {
    layer.require_matrix(codes);
    if (choices.expert) layer.refuse("it is one matrix, but --expert was given");
    if (suffix == "qweight") {
      weight = read_qweight(layer, codes, choices.group);
    } else if (is_bytes(codes)) {
      weight = read_floats(layer, codes, layer.take("weight_scale"),
                           suffix == "weight" ? "ModelOpt" : "compressed-tensors");
    } else {
      layer.require_words(codes, codes.shape);
      weight = read_compressed_integers(layer, codes, choices.group);
    }
  }
  if (choices.group && std::min(*choices.group, weight.k) != std::min(weight.group, weight.k))
    layer.refuse(fmt::format("its groups are of {}, but --group is {}", weight.group, *choices.group));
  layer.require_nothing_else();
  return weight;
}

PackedWeight PackedInput::upload(const Context& context) const {
  std::vector<Buffer> memory;
  const auto on_device = [&](const void* data, DType type, int64_t rows, int64_t cols) {
    const std::size_t bytes = rows * cols * size_of(type);
    context.upload(memory.emplace_back(context.allocate(bytes)).get(), data, bytes);
    return ConstView{memory.back().get(), type, rows, cols};
  };
  const int64_t groups = ceil_div(k, std::min(group, k));
  ConstCodes parts{on_device(codes.data(), DType::i8, n, k / 2),
                   on_device(scales.data(), scale_type, n, groups)};
  if (!zeros.empty()) parts.zero = on_device(zeros.data(), DType::i8, n, groups);
  if (format == Format::nvfp4)
    parts.global_scale = {on_device(&global_scale, DType::f32, 1, 1).data, DType::f32, 1, n, 0, 0};
  return pack_codes(parts, format, context, {.group = group});
}

}  // namespace matmux::cli
