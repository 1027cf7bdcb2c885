#include <algorithm>
#include <cstdio>

#include "cli/report_file.hpp"
#include "cli/sweep.hpp"
#include "support/csv.hpp"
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
  Problem problem;
  std::vector<double> ours_us;  ///< by mode
  std::optional<double> peer_us;
};

/// What a vendor's library is timed on: the product alone, with per-tensor scales.
Problem plain(const Problem& p) {
  Problem product = p;
  product.a.block_scaled = product.b.block_scaled = false;
  product.ops = {.out = p.a.type == DType::i8 ? DType::i32 : is_fp8(p.ops.out) ? DType::bf16 : p.ops.out};
  product.config.reset();
  return product;
}

Point measure(OperandPool& pool, const Problem& problem, std::span<const Mode> modes, const Peer& peer,
              double seconds) {
  const Workload workload(pool, problem);
  const Workload peers(pool, peer.is_vendor ? plain(problem) : problem);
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

  Point point{problem, time_interleaved(contenders, kRounds, seconds), std::nullopt};
  if (theirs) point.peer_us = point.ours_us.back();
  point.ours_us.resize(modes.size());
  return point;
}

void print_summary(const std::vector<Point>& points, std::span<const Mode> modes) {
  for (const std::string_view range : kRanges) {
    std::vector<Point> compared;
    std::copy_if(points.begin(), points.end(), std::back_inserter(compared),
                 [&](const Point& point) { return point.peer_us && range_of(point.problem.m) == range; });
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

}  // namespace

int benchmark(const Sweep& sweep, const BenchArguments& arguments, const ProblemForm& form,
              const ContextOptions& where) {
  ReportFile times(arguments.csv, "device,dtype,m,n,k,kernel,source,contender,us\n");
  const Context context(where);
  const std::vector<Problem> problems = problems_of(sweep, kSuiteM, form, context.device());
  context.prepare(problems);
  const Peer peer = find_peer(context, arguments.against);
  const std::span<const Mode> modes(kModes,
                                    context.device().platform == Platform::cpu ? 1 : std::size(kModes));

  fmt::print("{}, {}, against {}; microseconds a call, and speed-up\n{:>20} {:>6} {:>6} {:>10}",
             context.device().name, context.compiler(), peer.name, "M", "N", "K", "peer");
  for (const Mode& mode : modes) fmt::print(" {:>10}      ", mode.name);
  fmt::print(" kernel\n");

  OperandPool pool(context, problems.front().a.type);
  std::vector<Point> points;
  for (const Problem& p : problems) {
    const Point& point = points.emplace_back(measure(pool, p, modes, peer, arguments.seconds));
    const Plan chosen = plan(p, context.device(), context.tuning());
    const std::string key =
        fmt::format("{},{},{},{},{},{},{}", csv::quote(context.device().name), name_of(p.a.type), p.m, p.n,
                    p.k, name_of(chosen.config), name_of(chosen.source));
    fmt::print("{:<11}{:>9} {:>6} {:>6} {:>10}", fmt::format("[{}/{}]", points.size(), problems.size()), p.m,
               p.n, p.k, point.peer_us ? fmt::format("{:.2f}", *point.peer_us) : "-");
    if (point.peer_us) times.add(fmt::format("{},{},{:.3f}\n", key, peer.name, *point.peer_us));
    for (std::size_t mode = 0; mode < modes.size(); ++mode) {
      const double us = point.ours_us[mode];
      fmt::print(" {:>10.2f} {:<5}", us, point.peer_us ? fmt::format("{:.2f}x", *point.peer_us / us) : "");
      times.add(fmt::format("{},{},{:.3f}\n", key, modes[mode].name, us));
    }
    fmt::print(" {}\n", name_of(chosen.config));
    std::fflush(stdout);
    times.save();
  }
  print_summary(points, modes);
  return 0;
}

}  // namespace matmux::cli
