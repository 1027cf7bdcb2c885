#include "plan/moe.hpp"

#include <algorithm>
#include <utility>

#include "api/state.hpp"
#include "matmux/rehearsal.hpp"
#include "plan/groups.hpp"
#include "plan/validate.hpp"
#include "support/parallel.hpp"

namespace matmux {
namespace {

MoeLauncher make_launcher(const MoeProblem& problem, detail::ContextState& state) {
  Backend& backend = *state.backend;
  MoeLauncher made{plan(problem, backend.device(), state.tuning), {}, {}, {}};
  const auto prepare_product = [&](MoePlan::Product& product) {
    product.plan.candidates = std::vector<Candidate>();
    if (product.quantization) backend.prepare_quantizer(*product.quantization);
    return is_empty(product.problem) ? nullptr : backend.prepare(product.problem, product.plan, nullptr);
  };
  made.gate_up = prepare_product(made.plan.gate_up);
  made.down = prepare_product(made.plan.down);
  if (made.plan.sorts) made.passes = backend.prepare_routing(problem.down.a.type, made.plan.sum_ops);
  return made;
}

std::shared_ptr<const MoeLauncher> launcher_for(const MoeProblem& problem, detail::ContextState& state) {
  return state.moe_launchers.get(problem, [&] { return make_launcher(problem, state); });
}

/// Each row as a matrix of its own.
template <class AnyView>
AnyView rows_as_batch(const AnyView& view) {
  return {view.data, view.type, 1, view.cols, view.cols, view.col_stride, view.rows, view.row_stride};
}

/// One piece of a batch.
class Layer {
 public:
  Layer(const MoeLauncher& launcher, Backend& backend, const Experts& gate_up, const Experts& down,
        const Routing& routing, const MoeOptions& options)
      : launcher_(launcher),
        plan_(launcher.plan),
        backend_(backend),
        gate_up_{gate_up.weight.transposed(), product_options(gate_up, options, true)},
        down_{down.weight.transposed(), product_options(down, options, false)},
        routing_(routing),
        pairs_(routing.ids.rows * routing.ids.cols),
        scratch_(borrow_from(options.allocator, plan_.scratch.bytes, options.stream)) {
    if (!scratch_ && plan_.scratch.bytes > 0) scratch_ = backend.borrow(plan_.scratch.bytes, options.stream);
  }

  void run(const View& y, const ConstView& x) {
    const View middle = scratch_matrix(at(plan_.scratch.middle), x.type, pairs_, down_.b.rows);
    plan_.sorts ? run_sorted(y, x, middle) : run_pairs(y, x, middle);
  }

 private:
  struct Projection {
    ConstView b;
    Options options;
  };

  template <class T = void>
  [[nodiscard]] T* at(std::int64_t offset) const {
    return reinterpret_cast<T*>(static_cast<std::byte*>(scratch_.get()) + offset);
  }

  static void multiply(const Launcher& launch, const View& c, const ConstView& a, const Projection& by,
                       const GroupParams& groups) {
    if (launch) launch({c, a, by.b, by.options, nullptr, &groups});
  }

  void run_pairs(const View& y, const ConstView& x, const View& middle) {
    if (down_.options.residual) down_.options.residual = rows_as_batch(*down_.options.residual);
    multiply(launcher_.gate_up, rows_as_batch(middle), rows_as_batch(x), gate_up_,
             {int(pairs_), {}, nullptr, routing_, false});
    multiply(launcher_.down, rows_as_batch(y), rows_as_batch(middle), down_,
             {int(y.rows), {}, nullptr, routing_, true});
  }

  void run_sorted(const View& y, const ConstView& x, const View& middle) {
    const MoeScratch& scratch = plan_.scratch;
    const Options& options = down_.options;
    const std::optional<ConstView> residual = std::exchange(down_.options.residual, std::nullopt);
    const RouteParams route{
        routing_,
        at<int>(scratch.tokens),
        at<int>(scratch.places),
        {TileList::at(at(scratch.lists[0]), cluster_rows(plan_.gate_up.plan.config.tiling)),
         TileList::at(at(scratch.lists[1]), cluster_rows(plan_.down.plan.config.tiling))}};
    const View terms = scratch_matrix(at(scratch.terms), x.type, pairs_, y.cols);

    launcher_.passes.route(route, options.stream, options.pdl);
    // Each kernel lets the next start only once it has waited. So what ended two kernels ago may be read at
    // once.
    const ConstView input = input_for(plan_.gate_up, gate_up_, x, scratch.quantized_x, scratch.scales_of_x);
    const bool gathers = plan_.gate_up.problem.grouping == Grouping::gathered;
    gate_up_.options.constant_b = true;
    multiply(launcher_.gate_up, middle, input, gate_up_,
             {1, route.lists[0], gathers ? route.tokens : nullptr, routing_,
              plan_.gate_up.quantization.has_value()});
    multiply(launcher_.down, terms,
             input_for(plan_.down, down_, middle, scratch.quantized_middle, scratch.scales_of_middle), down_,
             {1, route.lists[1], nullptr, routing_, bool{launcher_.gate_up}});
    launcher_.passes.combine(
        {routing_, route.places, strided(ConstView(terms)), adding_epilogue(plan_.sum_ops, y, residual)},
        options.stream, options.pdl);
  }

  /// `wide` itself, or its quantised or sorted copy, whose scales join the projection's options.
  ConstView input_for(const MoePlan::Product& product, Projection& projection, const ConstView& wide,
                      std::int64_t values_at, std::int64_t scales_at) {
    if (!product.quantization) return wide;
    const Quantization& form = *product.quantization;
    const std::int64_t rows = form.scatters ? pairs_ : wide.rows;
    const View values = scratch_matrix(at(values_at), form.out, rows, wide.cols);
    const View scales = scratch_scales(at(scales_at), product.problem, rows);
    const QuantizeOptions options{.pdl = projection.options.pdl, .stream = projection.options.stream};
    backend_.quantize({values, scales, wide, options, form, false, at<int>(plan_.scratch.places)});
    if (form.has_scales()) projection.options.scale_a = scales;
    return values;
  }

  const MoeLauncher& launcher_;
  const MoePlan& plan_;
  Backend& backend_;
  Projection gate_up_, down_;
  Routing routing_;
  std::int64_t pairs_;
  Buffer scratch_;
};

/// The sizes of the pieces that a batch is cut into: all but the last, and the last.
std::pair<std::int64_t, std::int64_t> piece_sizes(const MoeProblem& problem) {
  const std::int64_t tokens = problem.gate_up.m,
                     size = ceil_div(tokens, ceil_div(tokens, problem.most_tokens()));
  return {size, (tokens - 1) % size + 1};
}

}  // namespace

void moe(const View& y, const ConstView& x, const Experts& gate_up, const Experts& down, const Indices& ids,
         const ConstView& weights, const Context& context, const MoeOptions& options) {
  const MoeProblem problem = MoeProblem::of(y, x, gate_up, down, ids, weights, options);
  if (y.empty() || Rehearsal::note(problem)) return;
  detail::ContextState& state = detail::state_of(context);
  const auto [size, last_size] = piece_sizes(problem);
  // Both are ready before anything is written.
  const auto whole = launcher_for(problem.with_tokens(size), state);
  const auto last = last_size == size ? whole : launcher_for(problem.with_tokens(last_size), state);

  MoeOptions own = options;
  for (std::int64_t first = 0; first < x.rows; first += size) {
    const std::int64_t rows = std::min(size, x.rows - first);
    const auto piece_of = [&](const auto& view) { return view.block(first, 0, rows, view.cols); };
    const Indices own_ids{
        piece_of(words_of(ids)).data, ids.is_64_bit, rows, ids.cols, ids.row_stride, ids.col_stride};
    if (options.residual) own.residual = piece_of(*options.residual);
    Layer(rows == size ? *whole : *last, *state.backend, gate_up, down,
          {own_ids, strided(piece_of(weights)), weights.type, int(problem.experts)}, own)
        .run(piece_of(y), piece_of(x));
  }
}

void prepare(std::span<const MoeProblem> problems, const Context& context) {
  std::vector<MoeProblem> pieces;
  for (const MoeProblem& problem : problems) {
    if (problem.gate_up.m == 0 || problem.down.n == 0) continue;
    const auto [size, last_size] = piece_sizes(problem);
    pieces.push_back(problem.with_tokens(size));
    if (last_size != size) pieces.push_back(problem.with_tokens(last_size));
  }
  // Many sizes share a few kernels. The products are compiled first, each distinct one on a thread of its
  // own.
  std::vector<Problem> products(2 * pieces.size());
  parallel_set_up(std::ssize(pieces), [&](std::int64_t index) {
    const MoePlan planned = plan(pieces[index], context.device(), context.tuning());
    products[2 * index] = planned.gate_up.problem;
    products[2 * index + 1] = planned.down.problem;
  });
  context.prepare(products);
  parallel_set_up(std::ssize(pieces),
                  [&](std::int64_t index) { launcher_for(pieces[index], detail::state_of(context)); });
}

}  // namespace matmux
