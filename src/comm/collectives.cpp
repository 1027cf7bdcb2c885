// all_reduce and matmul_all_reduce. Each validates a call and cuts c into pieces that fit the buffers. All
// ranks must cut at the same places, so the cuts depend only on what the ranks compare: the call's signature.
#include <algorithm>

#include "comm/state.hpp"
#include "plan/validate.hpp"

namespace matmux {
namespace {

using comm::Piece;
using comm::Reduction;

/// Pieces start at multiples of this, so that no tile of a product straddles two pieces.
constexpr std::int64_t kRowMultiple = 256;
// A large product is cut into up to four pieces, so that the sum of one overlaps the product of the next. A
// piece is never so small that its kernel would leave SMs idle.
constexpr std::int64_t kPiecesToOverlap = 4;
constexpr std::int64_t kFewestRowsToOverlap = 512;
constexpr std::int64_t kFewestElementsToOverlap = 4 << 20;

/// Validates as matmul() does, but names `operation` in the error.
Problem problem_of(std::string_view operation, const View& c, const ConstView& a, const ConstView& b,
                   const Options& options) {
  Argument{operation, "c", c}.require_type({DType::bf16, DType::f16, DType::f32, DType::e4m3, DType::e5m2});
  try {
    return Problem::of(c, a, b, options);
  } catch (const Error& error) {
    const std::string_view message = error.what();
    fail(error.kind(), "{}{}", operation, message.substr(message.find(':')));
  }
}

/// Every multiplier is odd, so calls that differ in one number, by less than 2^24, never share a signature.
u32 signature_of(const EpilogueParams& p, DType terms, bool follows_product) {
  const EpilogueOps& s = p.ops;
  u32 hash = 0;
  for (const int field : {p.m, p.n, int(terms), int(s.out), int(follows_product), int(s.has_bias),
                          int(s.activation), int(s.has_residual), int(s.has_out_scale)})
    hash = (hash + field) * 0x9e3779b1;
  return hash % (1U << comm::kSignatureBits);
}

/// If a product writes the terms straight into the buffer, `x` gives only their type.
Reduction reduction_of(std::string_view operation, const Call& call, const Problem& problem,
                       const ConstView& x, bool follows_product) {
  EpilogueParams epilogue = call.epilogue(problem);
  epilogue.scale_a = epilogue.scale_b = {nullptr, 0, 1};
  const u32 signature = signature_of(epilogue, x.type, follows_product);
  return {operation, epilogue, x, signature, call.options.pdl, call.options.stream};
}

/// Even an empty call has one piece. If another rank's call is not empty, the mismatch is then noticed.
std::vector<Piece> cut(const View& c, std::int64_t most_elements, std::int64_t most_rows = kMaxExtent) {
  if (c.empty()) return {Piece{0, 0, 0, 0}};
  const std::int64_t cols = std::min(c.cols, most_elements);
  std::int64_t rows = std::min(most_rows, most_elements / round_up(cols, comm::kLongestRun));
  if (rows < c.rows && rows > kRowMultiple) rows -= rows % kRowMultiple;
  std::vector<Piece> pieces;
  for (std::int64_t row = 0; row < c.rows; row += rows) {
    for (std::int64_t col = 0; col < c.cols; col += cols)
      pieces.push_back(
          {int(row), int(col), int(std::min(rows, c.rows - row)), int(std::min(cols, c.cols - col))});
  }
  return pieces;
}

std::int64_t rows_to_overlap(const View& c) {
  const std::int64_t rows = std::max({ceil_div(c.rows, kPiecesToOverlap), kFewestRowsToOverlap,
                                      ceil_div(kFewestElementsToOverlap, std::max<std::int64_t>(c.cols, 1))});
  return c.rows < 2 * rows ? kMaxExtent : round_up(rows, kRowMultiple);
}

/// The options for one piece's product. It applies the scales; the rest of the epilogue follows the sum over
/// ranks.
Options before_sum(Options options, const Piece& piece) {
  options.bias = options.residual = std::nullopt;
  options.activation = Activation::none;
  options.out_scale = {};
  if (std::optional<ConstView>& scales = options.scale_a.tensor; scales && scales->rows > 1)
    scales = scales->block(piece.row, 0, piece.rows, scales->cols);
  return options;
}

}  // namespace

void all_reduce(const View& c, const ConstView& x, Communicator& communicator,
                const AllReduceOptions& options) {
  constexpr std::string_view operation = "all_reduce";
  const int halves = is_gated(options.activation) ? 2 : 1;
  const Argument terms{operation, "x", x};
  const Argument result{operation, "c", c};
  terms.require_addressable();
  terms.require_type({DType::bf16, DType::f16, DType::f32});
  if (x.cols % halves != 0)
    fail(ErrorKind::argument, "{}: {} needs an even number of columns, but x has {}", operation,
         name_of(options.activation), x.cols);
  result.require_shape(x.rows, x.cols / halves);
  result.require_batch(1);

  // The epilogue is validated as that of a product with K = 0.
  const ConstView a{nullptr, DType::f32, x.rows, 0};
  const ConstView b{nullptr, DType::f32, 0, x.cols};
  const Options ops{.bias = options.bias,
                    .residual = options.residual,
                    .activation = options.activation,
                    .out_scale = options.out_scale,
                    .pdl = options.pdl,
                    .stream = options.stream};
  const Problem problem = problem_of(operation, c, a, b, ops);
  if (halves > 1 || !is_same(c, x)) result.require_apart_from(terms);

  Communicator::State& state = *communicator.state_;
  state.check(operation);
  Reduction reduction = reduction_of(operation, {c, a, b, ops, nullptr}, problem, x, false);
  for (const Piece& piece : cut(c, std::int64_t(state.options.buffer_bytes) / 4 / halves)) {
    reduction.piece = piece;
    state.route->reduce(reduction);
  }
}

void matmul_all_reduce(const View& c, const ConstView& a, const ConstView& b, Communicator& communicator,
                       const Options& options) {
  constexpr std::string_view operation = "matmul_all_reduce";
  const Problem whole = problem_of(operation, c, a, b, options);
  if (whole.hooks.has_map || whole.hooks.has_sink)
    fail(ErrorKind::argument, "{}: it takes no hooks, but an epilogue or a sink was given", operation);
  if (whole.is_gated())
    fail(ErrorKind::argument, "{}: it takes no {}; call matmul, and then all_reduce, which does", operation,
         name_of(options.activation));
  if (whole.grouping != Grouping::none)
    fail(ErrorKind::argument, "{}: it takes no batch, offsets or counts", operation);
  Communicator::State& state = *communicator.state_;
  const auto most_elements = std::int64_t(state.options.buffer_bytes) / 4;
  if (c.cols > most_elements) {
    fail(ErrorKind::argument, "{}: a row of FP32 must fit in the {} buffer_bytes, but N is {}", operation,
         state.options.buffer_bytes, c.cols);
  }
  state.check(operation);

  comm::Route& route = *state.route;
  const bool is_narrow =
      state.options.narrow_products && size_of(c.type) == 2 && route.takes_narrow_products();
  const bool overlaps = route.units_beside_product() > 0;
  const std::vector<Piece> pieces = cut(c, most_elements, overlaps ? rows_to_overlap(c) : kMaxExtent);
  Reduction reduction = reduction_of(operation, {c, a, b, options, nullptr}, whole,
                                     {nullptr, is_narrow ? c.type : DType::f32}, true);

  // Calls `use(launcher, call)` on a piece's product, unless it is empty.
  const auto with_product = [&](std::size_t index, const auto& use) {
    const Piece& piece = reduction.piece = pieces[index];
    reduction.slot = int(index % 2);
    reduction.beside_product = overlaps && index + 1 < pieces.size();
    if (c.empty()) return;
    const bool is_beside = overlaps && index > 0;
    Options own = before_sum(options, piece);
    // The first piece waits for the previous kernel, which may still be reading the buffer that it writes.
    // Later pieces need not wait. Each starts only after the previous piece's reduction has started, and by
    // then the reduction that last read its buffer has ended.
    if (own.pdl != Pdl::off && (is_beside || own.pdl == Pdl::no_wait))
      own.pdl = is_beside ? Pdl::no_wait : Pdl::on;
    const View terms = route.place_for(reduction);
    const ConstView rows = a.block(piece.row, 0, piece.rows, a.cols);
    use(*state.launcher(Problem::of(terms, rows, b, own), is_beside), Call{terms, rows, b, own, nullptr});
  };
  // Validate and compile every piece first. An error or a long compilation between two pieces would leave the
  // other ranks waiting.
  for (std::size_t index = 1; index < pieces.size(); ++index)
    with_product(index, [](const Launcher&, const Call&) {});
  for (std::size_t index = 0; index < pieces.size(); ++index) {
    with_product(index, [](const Launcher& launch, const Call& call) { launch(call); });
    route.reduce(reduction);
  }
}

}  // namespace matmux
