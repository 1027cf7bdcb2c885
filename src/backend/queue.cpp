#include "backend/queue.hpp"

#include <algorithm>
#include <utility>

#include "matmux/device/simt/params.hpp"
#include "plan/validate.hpp"
#include "support/fail.hpp"

namespace matmux {
namespace {

simt::Planes planes_of(const Plan& plan) {
  return {std::max(plan.config.planes, 1), plan.schedule.split_depth,
          plan.kernel_problem.m * plan.kernel_problem.n};
}

BufferParams buffer_params(const Options& options) {
  BufferParams params{};
  std::transform(options.buffers.begin(), options.buffers.end(), params.buffers, [](const NamedView& buffer) {
    const View& v = buffer.view;
    return Strided<void>{v.data, v.rows == 1 ? 0 : v.row_stride, v.cols == 1 ? 0 : v.col_stride};
  });
  return params;
}

int route_threads(std::int64_t items) {
  return static_cast<int>(std::clamp<std::int64_t>(round_up(items, 32), 32, simt::kRouteThreads));
}

/// About what the memory delivers between the end of one product and the start of the next.
Prefetch start_of(const ConstView& lines) {
  constexpr std::int64_t wanted_bytes = 4 << 20;
  if (lines.empty() || lines.is_packed() || !has_rows_aligned_to(lines, 16)) return {};
  const std::int64_t bytes =
      std::min(wanted_bytes / lines.rows, lines.cols * size_of(lines.type)) / 128 * 128;
  return {static_cast<const char*>(lines.data), lines.row_stride * size_of(lines.type),
          bytes > 0 ? static_cast<int>(lines.rows) : 0, static_cast<int>(bytes)};
}

}  // namespace

Prepared::Prepared(Problem of, Plan by, const jit::KernelSources& sources, const LoadKernel& load)
    : problem(std::move(of)),
      plan(std::move(by)),
      repack_a(sources.repack_a ? load(*sources.repack_a) : nullptr),
      repack_b(sources.repack_b ? load(*sources.repack_b) : nullptr),
      product(sources.product ? load(*sources.product) : nullptr),
      reducer(sources.reducer ? load(*sources.reducer) : nullptr),
      list_tiles(sources.list_tiles ? load(*sources.list_tiles) : nullptr) {
  plan.candidates = std::vector<Candidate>();
}

Quantizers::Passes Quantizers::get(const Quantization& form) {
  {
    const std::lock_guard lock(mutex_);
    for (const auto& [known, passes] : known_) {
      if (known == form) return passes;
    }
  }
  Passes made;
  for (const jit::Source& source : jit::quantize_sources(form, dialect_))
    made.kernels[made.count++] = load_(source);
  const std::lock_guard lock(mutex_);
  return known_.emplace_back(form, made).second;
}

/// A kernel would fault on host memory, and take the process's whole GPU context down with it. Memory that a
/// graph allocates is unknown to the driver until the graph runs.
void Queue::require_on_device(std::string_view operation, std::string_view name,
                              const ConstView& view) const {
  if (view.empty() || reaches(view.data) || is_capturing()) return;
  fail(ErrorKind::argument,
       "{}: {} must be in memory that the context's GPU can reach, but {} is not; for host memory, use "
       "Context({{.device = \"cpu\"}})",
       operation, name, view.data);
}

ConstView Queue::repack(Kernel kernel, const Plan& plan, const ConstView& lines, void* scratch) const {
  const View packed{scratch, lines.type, lines.rows, lines.cols, plan.scratch.line_pitch};
  const std::int64_t tiles = ceil_div(lines.rows, simt::kRepackLines) *
                             ceil_div(lines.cols * size_of(lines.type), simt::kRepackBytes);
  const simt::RepackParams params{strided(lines), strided(packed), lines.rows, lines.cols};
  enqueue(kernel, {tiles, simt::kThreads}, &params, &kNoHooks);
  return packed;
}

void Queue::multiply(const Prepared& prepared, const KernelInputs& inputs, const void* hooks) const {
  const Schedule& schedule = prepared.plan.schedule;
  const simt::GeneralParams params{strided(inputs.a), strided(inputs.b),        inputs.scales, inputs.packed,
                                   inputs.epilogue,   planes_of(prepared.plan), inputs.a.cols, inputs.groups};
  enqueue(prepared.product, {schedule.blocks, schedule.threads, schedule.shared_bytes}, &params, hooks);
}

void Queue::launch(const Prepared& prepared, const Call& call) const {
  const Options& options = call.options;
  const Plan& plan = prepared.plan;
  const auto require = [&](std::string_view name, const ConstView& view) {
    require_on_device("matmul", name, view);
  };
  require("a", call.a);
  require("b", call.b);
  if (!prepared.problem.hooks.has_sink) require("c", call.c);
  for_each_view(options, require);

  const BufferParams buffers = buffer_params(options);
  const void* hooks = call.lambdas != nullptr ? call.lambdas->lambdas : &buffers;
  const EpilogueParams epilogue = call.epilogue(prepared.problem);
  KernelInputs inputs{
      call.a,      call.b.transposed(), call.block_scales(prepared.problem), call.packed_matrix(), epilogue,
      options.pdl, options.constant_b};

  Buffer scratch = call.callers_scratch(plan.scratch.bytes());
  if (!scratch && plan.scratch.bytes() > 0) scratch = borrow(plan.scratch.bytes());
  auto* next = static_cast<std::byte*>(scratch.get());
  // The previous kernel may be the one that last used this memory, or the one that is filling it.
  if (scratch && inputs.pdl == Pdl::no_wait) inputs.pdl = Pdl::on;
  inputs.groups = call.groups != nullptr
                      ? *call.groups
                      : GroupParams{static_cast<int>(call.c.batch), {}, nullptr, {}, false};
  if (prepared.problem.grouping == Grouping::pairs) require_on_device(inputs.groups.routing);
  if (prepared.list_tiles != nullptr) {
    const ListParams params = call.list_params(plan, std::exchange(next, next + plan.scratch.list_bytes));
    enqueue(prepared.list_tiles, {1, route_threads(params.sizes.cols)}, &params, &kNoHooks);
    inputs.groups.list = params.list;
  }
  if (plan.scratch.a_bytes > 0)
    inputs.a = repack(prepared.repack_a, plan, inputs.a, std::exchange(next, next + plan.scratch.a_bytes));
  if (plan.scratch.b_bytes > 0) {
    inputs.b = repack(prepared.repack_b, plan, inputs.b, std::exchange(next, next + plan.scratch.b_bytes));
    inputs.constant_b = false;
  }
  if (prepared.reducer == nullptr) return multiply(prepared, inputs, hooks);

  inputs.epilogue = no_epilogue(plan.kernel_problem, next);
  multiply(prepared, inputs, &buffers);
  const std::int64_t tiles = ceil_div(call.c.rows, simt::kReduceRows) *
                             ceil_div(call.c.cols * (epilogue.ops.interleaved ? 2 : 1), simt::kReduceCols);
  const simt::ReduceParams params{{next, call.b.cols, 1}, planes_of(plan), epilogue};
  enqueue(prepared.reducer, {tiles, simt::kThreads}, &params, hooks);
}

void Queue::require_on_device(const Routing& routing) const {
  const ConstView ids = words_of(routing.ids);
  require_on_device("moe", "ids", ids);
  require_on_device("moe", "weights", {routing.weights.data, routing.weight_type, ids.rows, ids.cols});
}

void Queue::launch(Kernel route, const RouteParams& params) const {
  constexpr std::int64_t most_blocks = 32;
  require_on_device(params.routing);
  const std::int64_t pairs = params.routing.ids.rows * params.routing.ids.cols;
  const int threads = route_threads(std::max<std::int64_t>(pairs, params.routing.experts));
  enqueue(route,
          {.blocks = std::min(ceil_div(pairs, threads), most_blocks),
           .threads = threads,
           .joins_a_product = overlaps()},
          &params, &kNoHooks);
}

void Queue::launch(Kernel combine, const CombineParams& params, int units) const {
  constexpr std::int64_t blocks_per_unit = 16;
  const EpilogueParams& epilogue = params.epilogue;
  require_on_device("moe", "y", {epilogue.c.data, epilogue.ops.out, 1, 1});
  if (epilogue.ops.has_residual)
    require_on_device("moe", "residual", {epilogue.residual.data, epilogue.ops.residual, 1, 1});
  const std::int64_t down = ceil_div(epilogue.m, simt::kReduceRows),
                     across = ceil_div(epilogue.n, simt::kReduceCols);
  const std::int64_t parts = ceil_div(across, ceil_div(across, ceil_div(units * blocks_per_unit, down)));
  enqueue(combine,
          {.blocks = down,
           .threads = simt::kThreads,
           .rows = static_cast<int>(parts),
           .joins_a_product = overlaps() && down * parts <= units},
          &params, &kNoHooks);
}

void Queue::launch(Kernel pack, PackPass pass, const PackParams& params) const {
  const std::pair<std::string_view, const void*> parts[] = {{"the weight", params.wide.first.data},
                                                            {"codes", params.codes.first.data},
                                                            {"scale", params.scale.first.data},
                                                            {"zero", params.zero.first.data},
                                                            {"global_scale", params.global_scale.first.data},
                                                            {"the packed weight", params.units}};
  for (const auto& [name, data] : parts) {
    if (data != nullptr) require_on_device("pack", name, {data, DType::i8, 1, 1});
  }
  enqueue(pack, {ceil_div(params.matrices * params.items_per_matrix(pass), simt::kThreads), simt::kThreads},
          &params, &kNoHooks);
}

void Queue::launch(const Quantizers::Passes& passes, const QuantizeCall& call, int units) const {
  const auto require = [&](std::string_view name, const ConstView& view) {
    require_on_device(call.operation(), name, view);
  };
  require(call.form.has_scales() ? "q" : "y", call.q);
  require("scale", call.scale);
  require("x", call.x);
  if (call.options.norm_weight) require("norm_weight", *call.options.norm_weight);
  if (call.options.prefetch) require("prefetch", *call.options.prefetch);
  if (call.options.add) {
    require("residual", call.options.add->residual);
    require("sum", call.options.add->sum);
  }

  // A thread takes four runs of eight, unless there are too few rows to fill the GPU that way. That choice
  // sets the order of a norm's sum.
  const bool keeps_order = call.batch_invariant && call.form.normalizes;
  const std::int64_t elements_a_thread = call.q.rows < units || keeps_order ? 8 : 32;
  const auto threads = static_cast<int>(std::clamp<std::int64_t>(
      round_up(ceil_div(call.x.cols, elements_a_thread), 32), 32, call.form.most_threads()));
  QuantizeParams params = call.params();
  if (passes.count > 1) {
    enqueue(passes.kernels[0], {1, 1}, &params, &kNoHooks);
    enqueue(passes.kernels[1], {std::min(call.q.rows, std::int64_t{units} * (2048 / threads)), threads},
            &params, &kNoHooks);
  }
  Grid grid{.blocks = call.q.rows, .threads = threads, .joins_a_product = overlaps() && call.q.rows <= units};
  if (grid.joins_a_product && call.options.prefetch)
    params.prefetch = start_of(call.options.prefetch->transposed());
  if (params.prefetch.lines > 0) grid.blocks = units;
  enqueue(passes.kernels[passes.count - 1], grid, &params, &kNoHooks);
}

}  // namespace matmux
