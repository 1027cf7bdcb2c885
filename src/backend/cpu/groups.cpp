// Batches, groups and the passes of moe() on the CPU. Each group is one dense product.
#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>
#include <vector>

#include "backend/cpu/kernels.hpp"
#include "support/parallel.hpp"

namespace matmux::cpu {
namespace {

using std::int64_t;

/// A group with fewer products than this runs on one thread, beside other groups.
constexpr double kProductsWorthSharing = 1 << 23;

/// The groups that have rows.
std::vector<ListedGroup> groups_of(const Problem& problem, const Plan& plan, const Call& call) {
  std::vector<ListedGroup> groups;
  if (call.groups != nullptr) {
    const TileList& list = call.groups->list;
    for (u32 i = 0; i < *list.size; ++i) {
      if (list.entries[i].first == i) groups.push_back(list.entries[i]);
    }
    return groups;
  }
  for (int group = 0, end = 0; group < problem.groups; ++group) {
    const int begin = problem.grouping == Grouping::offsets ? end : 0;
    end = problem.grouping == Grouping::batched
              ? int(problem.m)
              : std::max(begin, call.list_params(plan, nullptr).clamped(group));
    if (end > begin) groups.push_back({group, begin, end, 0});
  }
  return groups;
}

template <class AnyView>
AnyView matrix_of(const AnyView& view, int group) {
  return view.matrix(view.batch > 1 ? group : 0);
}

/// A group's rows of a matrix that has one for each row of c, or only one for all.
template <class AnyView>
AnyView rows_of(const AnyView& view, const ListedGroup& group) {
  const AnyView own = matrix_of(view, group.group);
  return own.rows == 1 ? own : own.block(group.begin, 0, group.end - group.begin, own.cols);
}

ConstView gather(const ConstView& from, const int* rows, int64_t count, std::vector<std::byte>& storage) {
  const int size = size_of(from.type);
  storage.resize(count * from.cols * size);
  const View to{storage.data(), from.type, count, from.cols};
  const int64_t run = from.col_stride == 1 ? from.cols : 1;
  for (int64_t row = 0; row < count; ++row) {
    for (int64_t col = 0; col < from.cols; col += run)
      std::memcpy(to.address(row, col), from.address(rows[row], col), run * size);
  }
  return to;
}

void multiply_group(const Plan& plan, const Call& call, const ListedGroup& group) {
  std::vector<std::byte> gathered_a, gathered_scales;
  const auto rows_of_a = [&](const ConstView& view, std::vector<std::byte>& storage) {
    const int* rows = call.groups != nullptr ? call.groups->rows : nullptr;
    return rows != nullptr ? gather(view, rows + group.begin, group.end - group.begin, storage)
                           : rows_of(view, group);
  };
  Options options = call.options;
  if (auto& scale = options.scale_a.tensor) scale = rows_of_a(*scale, gathered_scales);
  if (auto& scale = options.scale_b.tensor) scale = matrix_of(*scale, group.group);
  if (options.bias) options.bias = matrix_of(*options.bias, group.group);
  if (options.residual) options.residual = rows_of(*options.residual, group);
  multiply(plan.kernel_problem, plan.config, plan.schedule,
           {rows_of(call.c, group), rows_of_a(call.a, gathered_a), matrix_of(call.b, group.group), options,
            nullptr});
}

}  // namespace

void multiply_groups(const Problem& problem, const Plan& plan, const Device& device, const Call& call) {
  const std::vector<ListedGroup> groups = groups_of(problem, plan, call);
  Problem dense = problem.grouped(Grouping::none, 1);
  dense.split_k = 1;
  std::map<int, Plan> plans;
  std::vector<ListedGroup> small, large;
  for (const ListedGroup& group : groups) {
    dense.m = group.end - group.begin;
    if (!plans.contains(int(dense.m))) plans.emplace(dense.m, matmux::plan(dense, device, {}));
    const bool is_small = std::ssize(groups) >= device.units &&
                          double(dense.m + 2) * double(dense.n * dense.k) < kProductsWorthSharing;
    (is_small ? small : large).push_back(group);
  }
  const auto run = [&](const ListedGroup& group) {
    multiply_group(plans.at(group.end - group.begin), call, group);
  };
  parallel_for(std::ssize(small), [&](int64_t index) { run(small[index]); });
  std::ranges::for_each(large, run);
}

void route(const RouteParams& p) {
  const Routing& routing = p.routing;
  const u32 pairs = u32(routing.ids.rows) * routing.top_k();
  std::vector<int> next(routing.experts + 1);
  for (u32 pair = 0; pair < pairs; ++pair) {
    if (const int expert = routing.expert(pair); expert >= 0) ++next[expert + 1];
  }
  std::partial_sum(next.begin(), next.end(), next.begin());
  for (const TileList& list : p.lists) {
    *list.size = 0;
    for (int expert = 0; expert < routing.experts; ++expert) {
      list.add({expert, next[expert], next[expert + 1], *list.size});
      *list.size += list.entries_for(next[expert + 1] - next[expert]);
    }
  }
  for (u32 pair = 0; pair < pairs; ++pair) {
    const int expert = routing.expert(pair);
    p.places[pair] = expert >= 0 ? next[expert]++ : -1;
    if (expert >= 0) p.tokens[p.places[pair]] = int(pair / routing.top_k());
  }
}

void combine(DType terms, const CombineParams& p) {
  const Routing& routing = p.routing;
  const Epilogue<DynamicOps> epilogue(p.epilogue);
  const int64_t width = p.epilogue.n;
  const auto add_token = [&](int64_t token) {
    std::vector<float> sum(width);
    for (int64_t slot = 0; slot < routing.ids.cols; ++slot) {
      const int place = p.places[token * routing.ids.cols + slot];
      if (place < 0) continue;
      const float weight = routing.weights.read(routing.weight_type, token, slot);
      with_element_type(terms, [&](auto zero) {
        const auto* row = p.terms.at<const decltype(zero)>(place, 0);
        for (int64_t n = 0; n < width; ++n) sum[n] += weight * to_float(row[n]);
      });
    }
    for (int64_t n = 0; n < width; ++n) sum[n] = epilogue.finish(sum[n], epilogue.residual(token, n));
    const Strided<void>& y = p.epilogue.c;
    convert({y.at(p.epilogue.ops.out, token, 0), p.epilogue.ops.out, 1, width, 0, y.col_stride},
            view(sum.data(), 1, width));
  };
  parallel_for(p.epilogue.m, add_token, p.epilogue.m * width > 1 << 16);
}

}  // namespace matmux::cpu
