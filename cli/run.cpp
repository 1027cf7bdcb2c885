#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "cli/commands.hpp"
#include "cli/input.hpp"
#include "cli/packed_input.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace matmux::cli {
namespace {

namespace fs = std::filesystem;

/// Where the result goes. All that can be wrong with that is found before the work is done.
class Output {
 public:
  explicit Output(const RunArguments& arguments) {
    const TensorPath path = TensorPath::parse(arguments.output);
    file_ = path.file;
    name_ = path.tensor.value_or("c");
    const std::string extension = lowercase(file_.extension().string());
    is_npy_ = extension == ".npy";
    if (is_npy_ ? path.tensor.has_value()
                : extension != ".safetensors" || name_.empty() || name_ == "__metadata__") {
      fail(ErrorKind::argument,
           "the output must be FILE.npy, FILE.safetensors or FILE.safetensors:NAME, but it is '{}'",
           arguments.output);
    }
    std::error_code error;
    if (!fs::is_directory(fs::absolute(file_).parent_path(), error)) {
      fail(ErrorKind::file, "cannot write {}: its directory does not exist", file_.string());
    }
    for (const std::string& input : {arguments.a, arguments.b, arguments.scale_a, arguments.scale_b,
                                     arguments.bias, arguments.residual, arguments.out_scale}) {
      if (fs::equivalent(TensorPath::parse(input).file, file_, error)) {
        fail(ErrorKind::file, "the output {} is also an input, which would be lost", file_.string());
      }
    }
    if (!is_npy_ && fs::is_regular_file(file_, error) && fs::file_size(file_, error) > 0) {
      std::vector<std::string> others = safetensors_names(InputFile(file_));
      std::erase(others, name_);
      if (!others.empty())
        fail(ErrorKind::file, "{} holds other tensors, such as '{}', which would be lost", file_.string(),
             others.front());
    }
  }

  /// NumPy has no BF16, so there the default is the FP32 sum itself.
  [[nodiscard]] DType default_type(DType input, bool has_steps) const {
    const DType type = default_output(input, has_steps);
    return is_npy_ && type == DType::bf16 ? DType::f32 : type;
  }

  [[nodiscard]] bool widens(DType type) const { return is_npy_ && (type == DType::bf16 || is_fp8(type)); }

  void write(const ConstView& c) const {
    if (!is_npy_) return write_safetensors(file_, name_, c);
    if (!widens(c.type)) return write_npy(file_, c);
    std::vector<float> wide(c.rows * c.cols);
    convert(view(wide.data(), c.rows, c.cols), c);
    write_npy(file_, view(wide.data(), c.rows, c.cols));
  }

 private:
  fs::path file_;
  std::string name_;
  bool is_npy_;
};

void check_agreement(const Input& a, const Input& b, bool transpose_b) {
  const std::int64_t k = a.view().cols;
  const ConstView logical_b = transpose_b ? b.view().transposed() : b.view();
  if (k != logical_b.rows) {
    const char* hint = k != logical_b.cols ? ""
                       : transpose_b       ? "; try without --transpose-b"
                                           : "; a weight stored (N,K) needs --transpose-b";
    fail(ErrorKind::argument, "shapes do not match: {} is {}, so K is {}, but {} is {}, so K is {}{}",
         a.tensor().name, shape_text(a.tensor().shape), k, b.tensor().name, shape_text(b.tensor().shape),
         logical_b.rows, hint);
  }
  const bool is_weight_only = size_of(a.type()) == 2 && size_of(b.type()) == 1;
  if (a.type() != b.type() && !(is_fp8(a.type()) && is_fp8(b.type())) && !is_weight_only) {
    fail(ErrorKind::type, "types do not match: {} is {}, but {} is {}; convert both with --dtype",
         a.tensor().name, name_of(a.type()), b.tensor().name, name_of(b.type()));
  }
}

/// A quantised tensor means little without the scale that is stored beside it. Beside `layer.weight`, that is
/// `layer.weight_scale`, `layer.weight_scale_inv` or the like, or else `layer.scale` or `layer.scales`.
void mention_unused_scale(const Tensor& tensor, std::string_view flag) {
  for (const std::string& sibling : tensor.siblings) {
    const std::size_t suffix = sibling.rfind("scale");
    if (suffix == std::string::npos) continue;
    const std::string stem = sibling.substr(0, suffix);
    const bool follows_the_name = (stem.ends_with('_') || stem.ends_with('.')) &&
                                  tensor.name.ends_with(fmt::format(":{}", stem.substr(0, suffix - 1)));
    if (follows_the_name || tensor.name.ends_with(fmt::format(":{}weight", stem)))
      fmt::print(stderr, "note: the file also holds {}, which is applied only if passed as {}\n", sibling,
                 flag);
  }
}

/// B, which is a plain matrix or a 4-bit layer.
class Weight {
 public:
  /// Checks it against `a`, whose columns an act-order layer also reorders.
  Weight(const RunArguments& arguments, const PackedChoices& choices, std::optional<DType> dtype, Input& a)
      : is_n_by_k_(arguments.transpose_b) {
    const TensorPath path = TensorPath::parse(arguments.b);
    Tensor tensor = read_tensor(path);
    if (!holds_codes(tensor)) {
      if (choices.group || choices.expert)
        fail(ErrorKind::argument, "--group and --expert are for a 4-bit B, but {} is not one", tensor.name);
      check_agreement(a, plain_.emplace(std::move(tensor), dtype), is_n_by_k_);
      if (arguments.scale_b.empty()) mention_unused_scale(plain_->tensor(), "--scale-b");
      return;
    }
    const PackedInput& layer = packed_.emplace(PackedInput::read(path, tensor, choices));
    if (!arguments.scale_b.empty())
      fail(ErrorKind::argument, "{} has its own scales, and takes no --scale-b", layer.name);
    if (a.view().cols != layer.k) {
      fail(ErrorKind::argument, "shapes do not match: {} is {}, so K is {}, but {} holds (N,K) = ({},{})",
           a.tensor().name, shape_text(a.tensor().shape), a.view().cols, layer.name, layer.n, layer.k);
    }
    if (!layer.order.empty()) a.reorder_columns(layer.order);
  }

  /// See Input::scale().
  [[nodiscard]] float scale() const { return plain_ ? plain_->scale() : 1; }

  [[nodiscard]] std::string remark() const {
    if (plain_) return plain_->remark();
    return packed_->origin +
           (packed_->format == Format::int4 ? fmt::format(", in groups of {}", packed_->group) : "");
  }

  /// As (N,K), with the memory that holds it.
  [[nodiscard]] std::pair<Buffer, ConstView> upload(const Context& context) const {
    if (plain_) {
      const Input::OnDevice copy = plain_->upload(context, !is_n_by_k_);
      return {copy.memory, copy.lines};
    }
    const PackedWeight copy = packed_->upload(context);
    return {copy.memory, copy.view};
  }

 private:
  bool is_n_by_k_;
  std::optional<Input> plain_;
  std::optional<PackedInput> packed_;
};

/// The product on the host, packed.
struct Result {
  Problem problem;
  std::vector<std::byte> bytes;

  [[nodiscard]] ConstView matrix() const {
    return {bytes.data(), problem.ops.out, problem.m, problem.c_cols()};
  }
};

Result multiply(const ConstView& a, const ConstView& b, DType type, const Context& context,
                const Options& options) {
  View c{nullptr, type, a.rows, is_gated(options.activation) ? b.cols / 2 : b.cols};
  const std::size_t bytes = static_cast<std::size_t>(c.rows * c.cols) * size_of(type);
  const Buffer memory = context.allocate(bytes);
  c.data = memory.get();
  Result result{Problem::of(c, a, b, options), std::vector<std::byte>(bytes)};
  matmul(c, a, b, context, options);
  context.download(result.bytes.data(), c.data, bytes);
  return result;
}

/// NaNs are passed over, and so are infinities unless `counts_infinity`.
template <class Element>
float largest_magnitude(const Result& result, bool counts_infinity) {
  float largest = 0;
  for (std::size_t at = 0; at < result.bytes.size(); at += sizeof(Element)) {
    Element element{};
    std::memcpy(&element, &result.bytes[at], sizeof element);
    const float magnitude = std::abs(to_float(element));
    if (counts_infinity || std::isfinite(magnitude)) largest = std::max(largest, magnitude);
  }
  return largest;
}

bool is_normal_in_f16(float magnitude) { return magnitude >= 0x1p-14F && magnitude <= 65504; }

/// Reads the files of the scales and the epilogue, and keeps them on the device.
class Extras {
 public:
  explicit Extras(Context context) : context_(std::move(context)) {}

  /// `factor` is what the conversion of the operand took out of it.
  Scale scale(const std::string& text, std::string_view flag, float factor, bool vector_is_column,
              bool transposed = false) {
    if (text.empty()) return factor;
    Extra extra = Extra::read(text, flag, true);
    for (float& value : extra.values) {
      if (std::isnormal(value) && !std::isnormal(value * factor)) {
        fail(ErrorKind::type,
             "{} holds {}, which is out of range for f32 once it takes up the 2^{} of --dtype", extra.name,
             value, std::ilogb(factor));
      }
      value *= factor;
    }
    if (extra.values.size() == 1) return extra.values.front();
    const ConstView uploaded = upload(extra, vector_is_column);
    return transposed ? uploaded.transposed() : uploaded;
  }

  std::optional<ConstView> matrix(const std::string& text, std::string_view flag) {
    return text.empty() ? std::nullopt : std::optional(upload(Extra::read(text, flag, false), false));
  }

 private:
  ConstView upload(const Extra& extra, bool vector_is_column) {
    ConstView matrix = extra.matrix(vector_is_column);
    const std::size_t bytes = extra.values.size() * sizeof(float);
    context_.upload(memory_.emplace_back(context_.allocate(bytes)).get(), matrix.data, bytes);
    matrix.data = memory_.back().get();
    return matrix;
  }

  Context context_;
  std::vector<Buffer> memory_;
};

}  // namespace

int run(const RunArguments& arguments, const ProblemForm& form, const ContextOptions& where) {
  const Output output(arguments);
  const std::optional<DType> dtype =
      form.dtype.empty() ? std::nullopt : std::optional(parse_dtype(form.dtype));
  Tensor first = read_tensor(TensorPath::parse(arguments.a));
  if (holds_codes(first)) fail(ErrorKind::type, "{} holds 4-bit codes, and only B may be packed", first.name);
  Input a(std::move(first), dtype);
  const Weight b(arguments, {form.group, arguments.expert}, dtype, a);
  if (arguments.scale_a.empty()) mention_unused_scale(a.tensor(), "--scale-a");

  const Context context(where);
  Extras extras(context);
  const Options options{.scale_a = extras.scale(arguments.scale_a, "--scale-a", a.scale(), true),
                        .scale_b = extras.scale(arguments.scale_b, "--scale-b", b.scale(),
                                                arguments.transpose_b, arguments.transpose_b),
                        .bias = extras.matrix(arguments.bias, "--bias"),
                        .residual = extras.matrix(arguments.residual, "--residual"),
                        .activation = form.activation_or(Activation::none),
                        .limit = form.limit,
                        .interleaved = form.interleaved,
                        .out_scale = extras.scale(arguments.out_scale, "--out-scale", 1, false),
                        .split_k = form.split_k,
                        .fast_accum = form.fast_accum,
                        .tf32 = form.tf32,
                        .batch_invariant = form.batch_invariant,
                        .epilogue = arguments.epilogue,
                        .config = form.forced()};

  const bool has_steps = options.activation != Activation::none ||
                         !(arguments.scale_a + arguments.scale_b + arguments.bias + arguments.residual +
                           arguments.out_scale + arguments.epilogue)
                              .empty();
  const DType out_type =
      form.out_dtype.empty() ? output.default_type(a.type(), has_steps) : parse_dtype(form.out_dtype);
  const Input::OnDevice tokens = a.upload(context, false);
  const std::pair<Buffer, ConstView> weights = b.upload(context);
  const auto product_in = [&](DType type) {
    return multiply(tokens.lines, weights.second.transposed(), type, context, options);
  };
  Result result = product_in(out_type);
  // FP16 has a narrow range. Unless it was asked for, a result that leaves that range is kept in FP32.
  if (form.out_dtype.empty() && out_type == DType::f16 &&
      !is_normal_in_f16(largest_magnitude<F16>(result, true))) {
    Result wide = product_in(DType::f32);
    const float largest = largest_magnitude<float>(wide, false);
    if (largest > 0 && !is_normal_in_f16(largest)) result = std::move(wide);
  }
  output.write(result.matrix());

  std::vector<std::string> remarks;
  if (!a.remark().empty()) remarks.push_back("; A: " + a.remark());
  if (!b.remark().empty()) remarks.push_back("; B: " + b.remark());
  if (result.matrix().type != out_type) remarks.emplace_back("; C kept in FP32, since f16 cannot hold it");
  if (output.widens(out_type))
    remarks.push_back(fmt::format("; C stored as float32, since .npy has no {}", name_of(out_type)));
  fmt::print("wrote {}: {}, on {} by {}{}\n", arguments.output, describe(result.problem),
             context.device().name, name_of(plan(result.problem, context.device(), context.tuning()).config),
             fmt::join(remarks, ""));
  return 0;
}

}  // namespace matmux::cli
