#include <algorithm>
#include <cstdio>
#include <ranges>

#include "cli/report_file.hpp"
#include "cli/sweep.hpp"
#include "support/csv.hpp"
#include "timing/layer_workload.hpp"
#include "tools/cublaslt.hpp"
#include "tools/divisor_rule.hpp"

namespace matmux::cli {
namespace {

using namespace timing;
using namespace tools;

constexpr int kRounds = 7;

struct Mode {
  std::string_view name;
  Pdl pdl;
  bool constant_b;
};

constexpr Mode kModes[] = {
    {"plain", Pdl::off, false}, {"default", Pdl::automatic, false}, {"constant_b", Pdl::automatic, true}};

struct Peer {
  std::string name = "no peer";
  std::function<std::optional<Product>(const Workload&)> product = [](const Workload&) {
    return std::nullopt;
  };
  bool is_vendor = false;
};

std::optional<Product> fastest_proposal(const VendorLibrary& vendor, const Workload& workload) {
  std::vector<Product> products = vendor.proposals(workload.operands(Side::peer, 0));
  std::erase_if(products, [&](const Product& product) { return workload.check(product).has_value(); });
  if (products.empty()) return std::nullopt;
  std::vector<RecordedCalls> contenders;
  contenders.reserve(products.size());
  for (const Product& product : products) contenders.push_back(workload.record(product, Side::peer));
  const std::vector<double> times = time_interleaved(contenders, 3);
  return products[std::min_element(times.begin(), times.end()) - times.begin()];
}

Peer find_peer(const Context& context, const std::string& against) {
  if (against == "divisor-rule") {
    return {"the divisor rule", [](const Workload& workload) -> std::optional<Product> {
              const std::optional<Config> config =
                  divisor_rule(workload.problem(), workload.context().device());
              if (!config) return std::nullopt;
              return our_product(workload.context(), {.config = config});
            }};
  }
  if (against == "nothing" || context.device().platform != Platform::cuda) return {};
  try {
    const VendorLibrary vendor = cublaslt(context);
    return {vendor.name, std::bind_front(fastest_proposal, vendor), true};
  } catch (const Error& error) {
    fmt::print("{}\n", error.what());
    return {};
  }
}

struct Point {
  Size size;
  std::string kind, kernel;
  PlanSource source;
  std::vector<double> ours_us{};  ///< by mode
  std::optional<double> peer_us{};
};

/// What a vendor's library is timed on: the product alone, with per-tensor scales and b in a's type.
Problem plain(const Problem& p) {
  Problem product = p;
  product.a.block_scaled = product.b.block_scaled = false;
  if (p.mainloop().decodes_b()) product.b = Problem::packed(p.m, p.n, p.k, p.a.type, {}, is_k_by_n(p)).b;
  product.batch_invariant = false;
  product.ops = {.out = p.a.type == DType::i8 ? DType::i32 : is_fp8(p.ops.out) ? DType::bf16 : p.ops.out};
  product.config.reset();
  return product;
}

Point measure(OperandPool& pool, const Problem& problem, std::span<const Mode> modes, const Peer& peer,
              double seconds) {
  const Workload workload(pool, problem);
  std::optional<Workload> vendors;
  if (peer.is_vendor) vendors.emplace(pool, plain(problem));
  const Workload& peers = vendors ? *vendors : workload;
  std::vector<RecordedCalls> contenders;
  const auto enter = [&](const Product& product, Side side) {
    const Workload& own = side == Side::ours ? workload : peers;
    if (const auto fault = own.check(product))
      fail(ErrorKind::device, "wrong result at {}: {}", describe(problem), *fault);
    contenders.push_back(own.record(product, side));
  };
  for (const Mode& mode : modes) {
    enter(our_product(workload.context(), {.split_k = problem.split_k,
                                           .pdl = mode.pdl,
                                           .constant_b = mode.constant_b,
                                           .config = problem.config}),
          Side::ours);
  }
  const std::optional<Product> theirs = peer.product(peers);
  if (theirs) enter(*theirs, Side::peer);

  const Plan chosen = plan(problem, pool.context().device(), pool.context().tuning());
  Point point{{problem.m, problem.n, problem.k},
              TuningRow::kind_of(problem),
              name_of(chosen.config),
              chosen.source,
              time_interleaved(contenders, kRounds, seconds)};
  if (theirs) point.peer_us = point.ours_us.back();
  point.ours_us.resize(modes.size());
  return point;
}

Point measure(OperandPool& pool, const MoeProblem& layer, std::span<const Mode> modes, const Peer& /*peer*/,
              double seconds) {
  const LayerWorkload workload(pool, layer);
  std::vector<RecordedCalls> contenders;
  for (const Mode& mode : modes) {
    const MoeOptions options{.pdl = mode.pdl, .constant_b = mode.constant_b};
    if (const auto fault = workload.check(options))
      fail(ErrorKind::device, "wrong result at {}: {}", describe(layer), *fault);
    contenders.push_back(workload.record(options));
  }
  const MoePlan chosen = plan(layer, pool.context().device(), pool.context().tuning());
  return {{layer.down.m, layer.down.k, layer.down.n},
          TuningRow::kind_of(chosen.gate_up.problem),
          name_of(chosen.gate_up.plan.config) + " " + name_of(chosen.down.plan.config),
          chosen.gate_up.plan.source,
          time_interleaved(contenders, kRounds, seconds)};
}

void print_summary(const std::vector<Point>& points, std::span<const Mode> modes) {
  for (const std::string_view range : kRanges) {
    const auto is_compared = [&](const Point& point) {
      return point.peer_us && range_of(point.size.m) == range;
    };
    const auto compared = points | std::views::filter(is_compared) | std::ranges::to<std::vector>();
    if (compared.empty()) continue;
    fmt::print("{:<8} {:>3} points, geometric-mean speed-up:", range, compared.size());
    for (std::size_t mode = 0; mode < modes.size(); ++mode) {
      std::vector<double> ratios(compared.size());
      std::ranges::transform(compared, ratios.begin(),
                             [&](const Point& point) { return *point.peer_us / point.ours_us[mode]; });
      fmt::print("  {} {:.3f}x (worst {:.2f}x)", modes[mode].name, geometric_mean(ratios),
                 std::ranges::min(ratios));
    }
    fmt::print("\n");
  }
}

void report(const Point& point, std::span<const Mode> modes, const Peer& peer, const Device& device,
            ReportFile& times) {
  const auto [m, n, k] = point.size;
  const std::string key = fmt::format("{},{},{},{},{},{},{}", csv::quote(device.name), point.kind, m, n, k,
                                      point.kernel, name_of(point.source));
  fmt::print("{:>9} {:>6} {:>6} {:>10}", m, n, k,
             point.peer_us ? fmt::format("{:.2f}", *point.peer_us) : "-");
  if (point.peer_us) times.add(fmt::format("{},{},{:.3f}\n", key, peer.name, *point.peer_us));
  for (std::size_t mode = 0; mode < modes.size(); ++mode) {
    const double us = point.ours_us[mode];
    fmt::print(" {:>10.2f} {:<5}", us, point.peer_us ? fmt::format("{:.2f}x", *point.peer_us / us) : "");
    times.add(fmt::format("{},{},{:.3f}\n", key, modes[mode].name, us));
  }
  fmt::print(" {}\n", point.kernel);
  std::fflush(stdout);
  times.save();
}

template <class AnyProblem>
void measure_all(const std::vector<AnyProblem>& problems, OperandPool pool, const Peer& peer, double seconds,
                 ReportFile& times) {
  const Context& context = pool.context();
  const std::span<const Mode> modes(kModes,
                                    context.device().platform == Platform::cpu ? 1 : std::size(kModes));
  fmt::print("{}, {}, against {}; microseconds a call, and speed-up\n{:>20} {:>6} {:>6} {:>10}",
             context.device().name, context.compiler(), peer.name, "M", "N", "K", "peer");
  for (const Mode& mode : modes) fmt::print(" {:>10}      ", mode.name);
  fmt::print(" kernel\n");

  std::vector<Point> points;
  for (const AnyProblem& problem : problems) {
    const Point& point = points.emplace_back(measure(pool, problem, modes, peer, seconds));
    fmt::print("{:<11}", fmt::format("[{}/{}]", points.size(), problems.size()));
    report(point, modes, peer, context.device(), times);
  }
  print_summary(points, modes);
}

}  // namespace

int benchmark(const Sweep& sweep, const BenchArguments& arguments, const ProblemForm& form,
              const ContextOptions& where) {
  ReportFile times(arguments.csv, "device,dtype,m,n,k,kernel,source,contender,us\n");
  const Context context(where);
  const std::vector<Size> sizes = sizes_of(sweep, worth_timing(kSuiteM, context.device()), form);
  if (form.is_layer()) {
    const std::vector<MoeProblem> layers = form.layers(sizes);
    prepare(layers, context);
    measure_all(layers, {context, layers.front().gate_up.a.type}, {}, arguments.seconds, times);
    return 0;
  }
  const std::vector<Problem> problems = form.problems(sizes);
  context.prepare(problems);
  const Problem& first = problems.front();
  const Peer peer = first.grouping == Grouping::none ? find_peer(context, arguments.against) : Peer{};
  if (peer.is_vendor && first.mainloop().decodes_b())
    fmt::print("the peer multiplies weights in {}\n", name_of(first.a.type));
  measure_all(problems, {context, first.a.type}, peer, arguments.seconds, times);
  return 0;
}

}  // namespace matmux::cli
