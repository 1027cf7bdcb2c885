#include "matmux/problem.hpp"

#include <algorithm>
#include <cctype>

#include "matmux/device/common/hooks.hpp"
#include "matmux/pack.hpp"
#include "plan/groups.hpp"
#include "plan/packing.hpp"
#include "plan/validate.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace matmux {
namespace {

constexpr std::int64_t kLineAlignment = 16;
constexpr std::initializer_list<DType> kWideFloats = {DType::bf16, DType::f16, DType::f32};

/// `lines` has its lines as rows.
Layout layout_of(const ConstView& lines) {
  if (has_rows_aligned_to(lines, kLineAlignment)) return Layout::k_major;
  if (lines.cols == 1 || lines.col_stride == 1) return Layout::k_major_unaligned;
  return has_rows_aligned_to(lines.transposed(), kLineAlignment) ? Layout::mn_major : Layout::strided;
}

/// Notes how the kernels may access c, or a residual.
void note_alignment(Problem& problem, const ConstView& view) {
  problem.c_is_aligned &= has_rows_aligned_to(view, kLineAlignment);
  problem.ops.vectorized &=
      view.cols % 4 == 0 && has_rows_aligned_to(view, std::int64_t{4} * size_of(view.type));
}

void check_shapes(const ConstView& c, const ConstView& a, const ConstView& b, bool is_gated) {
  if (a.cols != b.rows) {
    fail(ErrorKind::argument, "matmul: a's columns must match b's rows, but a is ({},{}) and b is ({},{}){}",
         a.rows, a.cols, b.rows, b.cols,
         a.cols == b.cols ? "; a weight stored (N,K) is passed transposed" : "");
  }
  const std::int64_t cols = is_gated ? b.cols / 2 : b.cols;
  if (c.rows != a.rows || c.cols != cols) {
    fail(ErrorKind::argument,
         "matmul: c must be ({},{}), as a is ({},{}) and b is ({},{}){}, but it is ({},{})", a.rows, cols,
         a.rows, a.cols, b.rows, b.cols, is_gated ? " under a gated activation" : "", c.rows, c.cols);
  }
}

/// A name goes into kernel source, so it must be no more than a name.
void check_name(const std::string& name, const HookForms& so_far) {
  const auto is_letter = [](unsigned char letter) {
    return letter < 128 && (std::isalnum(letter) != 0 || letter == '_');
  };
  const bool is_taken = name == "v" || name == "row" || name == "col" ||
                        std::any_of(so_far.buffers.begin(), so_far.buffers.end(),
                                    [&](const auto& other) { return other.first == name; });
  if (name.empty() || !std::all_of(name.begin(), name.end(), is_letter) || std::isdigit(name.front()) != 0 ||
      is_taken) {
    fail(ErrorKind::argument,
         "matmul: a buffer's name must be an identifier of its own, and not v, row or col, but it is '{}'",
         name);
  }
}

HookForms hooks_of(const Options& options, const HookForms& lambdas) {
  const bool has_text = !options.epilogue.empty() || !options.sink.empty();
  if (has_text && lambdas.are_compiled)
    fail(ErrorKind::argument, "matmul: hooks must be all lambdas or all text, but both were given");
  if (!has_text && !options.buffers.empty()) {
    fail(ErrorKind::argument, "matmul: buffers are for an epilogue or a sink in text, but there is neither");
  }
  if (!has_text) return lambdas;
  if (options.buffers.size() > kMostBuffers) {
    fail(ErrorKind::argument, "matmul: hooks take at most {} buffers, but there are {}", kMostBuffers,
         options.buffers.size());
  }
  HookForms hooks{.has_map = !options.epilogue.empty(),
                  .has_sink = !options.sink.empty(),
                  .map = options.epilogue,
                  .sink = options.sink};
  for (const NamedView& buffer : options.buffers) {
    check_name(buffer.name, hooks);
    hooks.buffers.emplace_back(buffer.name, buffer.view.type);
  }
  return hooks;
}

void note_epilogue(Problem& problem, const ConstView& c, const ConstView& a, const ConstView& b,
                   const Options& options) {
  const auto require_f32 = [](const Scale& scale, std::string_view name) {
    if (scale.tensor) Argument{"matmul", name, *scale.tensor}.require_type({DType::f32});
  };
  require_f32(options.scale_a, "scale_a");
  require_f32(options.scale_b, "scale_b");
  require_f32(options.out_scale, "out_scale");
  if (options.out_scale.tensor)
    Argument{"matmul", "out_scale", *options.out_scale.tensor}.require_shape(1, 1);
  const ScaleForm of_a = form_of_scale_a(options.scale_a, a);
  const ScaleForm of_b = form_of_scale_b(options.scale_b, b);

  EpilogueOps& ops = problem.ops;
  problem.a.block_scaled = of_a == ScaleForm::block;
  problem.b.block_scaled = of_b == ScaleForm::block;
  ops.token_scale = of_a == ScaleForm::line;
  ops.channel_scale = of_b == ScaleForm::line;
  // An i32 c refuses any epilogue, which a scale for the whole tensor would otherwise not count as.
  ops.has_out_scale = !options.out_scale.is_one() ||
                      (c.type == DType::i32 && !(options.scale_a.is_one() && options.scale_b.is_one()));
  if (options.bias) {
    const Argument bias{"matmul", "bias", *options.bias};
    bias.require_shape(1, b.cols);
    bias.require_type(kWideFloats);
    ops.has_bias = true;
    ops.bias = options.bias->type;
  }
  if (options.residual) {
    const Argument residual{"matmul", "residual", *options.residual};
    residual.require_shape(c.rows, c.cols);
    residual.require_type(kWideFloats);
    ops.has_residual = true;
    ops.residual = options.residual->type;
    note_alignment(problem, *options.residual);
  }
}

void note_packed(Problem& problem, const ConstView& b, const Options& options) {
  if (b.row_stride != 1)
    fail(ErrorKind::argument, "matmul: a packed weight is (N,K), and must be passed transposed");
  if (!options.scale_b.is_one())
    fail(ErrorKind::argument, "matmul: a packed weight has its own scales, but scale_b was given too");
  problem = problem.with(b.packed.packing);
  problem.b.type = decoding_for(b.packed, problem.a.type).type;
}

/// Works out how the operands' matrices go together.
void note_grouping(Problem& problem, const ConstView& c, const ConstView& a, const ConstView& b,
                   const Options& options) {
  if (options.offsets && options.counts)
    fail(ErrorKind::argument, "matmul: it takes offsets or counts, but both were given");
  const std::int64_t groups = options.offsets ? b.batch : c.batch, batch = options.offsets ? 1 : c.batch;
  if (const std::optional<Indices>& sizes = options.offsets ? options.offsets : options.counts) {
    const std::string_view name = options.offsets ? "offsets" : "counts";
    require_addressable("matmul", name, *sizes);
    Argument{"matmul", name, words_of(*sizes)}.require_shape(1, groups);
  }
  const auto require = [](std::string_view name, const std::optional<ConstView>& view,
                          std::int64_t matrices) {
    if (view) Argument{"matmul", name, *view}.require_batch_or_one(matrices);
  };
  Argument{"matmul", "c", c}.require_batch(batch);
  require("a", a, batch);
  require("b", b, groups);
  require("scale_a", options.scale_a.tensor, batch);
  require("scale_b", options.scale_b.tensor, groups);
  require("bias", options.bias, groups);
  require("residual", options.residual, batch);
  require("out_scale", options.out_scale.tensor, 1);
  for (const NamedView& buffer : options.buffers) require(buffer.name, buffer.view, 1);
  problem.grouping = options.offsets  ? Grouping::offsets
                     : options.counts ? Grouping::counts
                     : batch != 1     ? Grouping::batched
                                      : Grouping::none;
  problem.groups = groups;
  problem.batch = batch;
}

}  // namespace

Problem Problem::grouped(Grouping how, std::int64_t count) const {
  Problem problem = *this;
  problem.grouping = how;
  problem.groups = count;
  problem.batch = batches_rows(how) ? count : 1;
  return problem;
}

bool is_always_batch_invariant() {
  static const bool is_set = environment("MATMUX_BATCH_INVARIANT") == "1";
  return is_set;
}

Problem Problem::with(const Packing& weight) const {
  if (!weight.is_packed()) return *this;
  Problem problem = *this;
  problem.b = {.type = a.type, .packing = weight};
  problem.ops.channel_scale = weight.format == Format::nvfp4;  // its global scale
  return problem;
}

Problem Problem::packed(std::int64_t m, std::int64_t n, std::int64_t k, DType input, const EpilogueOps& ops,
                        bool b_is_k_by_n) {
  Problem problem{.m = m,
                  .n = n,
                  .k = k,
                  .a = {input},
                  .b = {input},
                  .ops = ops,
                  .batch_invariant = is_always_batch_invariant()};
  validate(problem, "plan");
  problem.a.layout = layout_of({nullptr, input, m, k});
  problem.b.layout =
      layout_of(b_is_k_by_n ? ConstView{nullptr, input, k, n}.transposed() : ConstView{nullptr, input, n, k});
  problem.ops.vectorized = true;
  note_alignment(problem, {nullptr, ops.out, m, problem.c_cols()});
  if (ops.has_residual) note_alignment(problem, {nullptr, ops.residual, m, problem.c_cols()});
  return problem;
}

Problem describe_product(std::string_view operation, const ConstView& c, const ConstView& a,
                         const ConstView& b, const Options& options, const HookForms& lambdas) {
  Problem problem{.m = a.rows,
                  .n = b.cols,
                  .k = a.cols,
                  .a = {a.type, layout_of(a)},
                  .b = {b.type, layout_of(b.transposed())},
                  .fast_accum = options.fast_accum,
                  .tf32 = options.tf32,
                  .ops = {.out = c.type,
                          .activation = options.activation,
                          .has_limit = options.limit.has_value(),
                          .interleaved = options.interleaved},
                  .hooks = hooks_of(options, lambdas),
                  .split_k = options.split_k,
                  .config = options.config,
                  .batch_invariant = options.batch_invariant || is_always_batch_invariant()};
  if (options.limit && !(*options.limit >= 0))
    fail(ErrorKind::argument, "{}: limit must not be negative, but it is {}", operation, *options.limit);
  check_shapes(c, a, b, problem.is_gated());
  note_alignment(problem, problem.hooks.has_sink ? ConstView{nullptr, DType::f32, c.rows, c.cols} : c);
  note_epilogue(problem, c, a, b, options);
  if (b.is_packed()) note_packed(problem, b, options);
  return problem;
}

Problem Problem::of(const ConstView& c, const ConstView& a, const ConstView& b, const Options& options,
                    const HookForms& lambdas) {
  // With a sink, c only gives the shape.
  const Argument output{"matmul", "c", lambdas.has_sink || !options.sink.empty() ? ConstView{} : c};
  output.require_addressable(Takes::batch);
  output.require_distinct_elements();
  const auto check_input = [&](std::string_view name, const ConstView& view) {
    const Argument input{"matmul", name, view};
    input.require_addressable(&view == &b ? Takes::batch_or_packed : Takes::batch);
    if (!options.residual || &view != &*options.residual || !is_same(view, c))
      output.require_apart_from(input);
  };
  check_input("a", a);
  check_input("b", b);
  for_each_view(options, check_input);
  Problem problem = describe_product("matmul", c, a, b, options, lambdas);
  note_grouping(problem, c, a, b, options);
  validate(problem, "matmul");
  return problem;
}

std::string describe(const Problem& p) {
  std::string text = fmt::format("(M,N,K) = ({},{},{}), {} x {} -> {}", p.m, p.n, p.k, name_of(p.a.type),
                                 p.b.packing.is_packed() ? name_of(p.b.packing.format) : name_of(p.b.type),
                                 name_of(p.ops.out));
  if (p.grouping != Grouping::none) text += fmt::format(", {} groups ({})", p.groups, name_of(p.grouping));
  const std::pair<bool, std::string_view> features[] = {
      {p.block_scaled(), "block scales"},
      {p.ops.token_scale, "token scales"},
      {p.ops.channel_scale, "channel scales"},
      {p.ops.has_bias, "bias"},
      {p.ops.activation != Activation::none, name_of(p.ops.activation)},
      {p.ops.has_limit, "limit"},
      {p.ops.interleaved, "interleaved"},
      {p.batch_invariant, "batch_invariant"},
      {p.ops.has_residual, "residual"},
      {p.mainloop().fast_accum, "fast_accum"},
      {p.mainloop().tf32, "tf32"},
      {p.hooks.has_map, "map"},
      {p.hooks.has_sink, "sink"}};
  for (const auto& [is_present, name] : features) {
    if (is_present) text.append(", ").append(name);
  }
  return text;
}

}  // namespace matmux
