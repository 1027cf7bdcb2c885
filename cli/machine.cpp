// The commands that are about the machine, and not about one product.
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>

#include "cli/commands.hpp"
#include "cli/progress.hpp"
#include "support/fail.hpp"
#include "verify/selftest.hpp"

namespace matmux::cli {
namespace {

constexpr std::size_t kConfigsAFamily = 4;

/// A few of each family, spread over its catalogue.
std::vector<Config> sample(const std::vector<Config>& catalogue) {
  std::vector<Config> chosen;
  for (auto first = catalogue.begin(); first != catalogue.end();) {
    const auto last =
        std::find_if(first, catalogue.end(), [&](const Config& c) { return c.family != first->family; });
    const auto step = ceil_div(last - first, std::ptrdiff_t{kConfigsAFamily});
    for (std::ptrdiff_t index = 0; index < last - first; index += step) chosen.push_back(first[index]);
    first = last;
  }
  return chosen;
}

bool can_write_in(std::filesystem::path directory) {
  std::error_code error;
  directory = std::filesystem::absolute(directory, error);
  while (directory.has_relative_path() && !std::filesystem::exists(directory, error))
    directory = directory.parent_path();
  return std::filesystem::is_directory(directory, error) && ::access(directory.c_str(), W_OK) == 0;
}

}  // namespace

int fill_cache(const std::string& target_name, const std::filesystem::path& directory, bool is_strict,
               const ProblemForm& form) {
  const Device& device = target(target_name);
  const std::optional<MoeProblem> layer =
      form.is_layer() ? std::optional(form.layer(4096, 4096, 4096)) : std::nullopt;
  const Problem like = layer ? layer->down : form.problem(4096, 4096, 16384);
  const auto progress = [](std::size_t done, std::size_t total) { show_progress("compiled", done, total); };
  int slowed = 0;
  std::function<void(std::string_view)> count;
  if (!is_strict) count = [&](std::string_view) { ++slowed; };
  const std::size_t kernels =
      layer ? precompile(device, *layer, directory, progress, count)
            : precompile(device, catalogue_problems(device, like), directory, progress, count);
  if (slowed > 0) fmt::print("registers are short in {} of the kernels, which --strict lists\n", slowed);
  if (kernels == 0) {
    fmt::print("the {} target has nothing to compile\n", target_name);
  } else {
    fmt::print("{0} holds {1} kernels for {2} -> {3} on {4}; use it with MATMUX_CACHE_DIR={0}\n",
               directory.string(), kernels, TuningRow::kind_of(like), name_of(like.ops.out), device.name);
  }
  return 0;
}

int info(const ContextOptions& where) {
  const Context context(where);
  const Device& device = context.device();
  fmt::print("matmux    {}\n", version());
  if (device.platform == Platform::cpu) {
    fmt::print("device    CPU, {} threads\n", device.units);
  } else if (device.platform == Platform::hip) {
    fmt::print("device    {}, gfx{}, {} CUs, {} GB/s\n", device.name, device.architecture, device.units,
               device.memory_gb_per_s);
  } else if (device.platform == Platform::metal) {
    fmt::print("device    {}, planned for as {} cores\n", device.name, device.units);
  } else {
    fmt::print("device    {}, sm_{}, {} SMs, {} GB/s\n", device.name, device.architecture, device.units,
               device.memory_gb_per_s);
  }
  for (const std::string& reason : context.passed_over()) fmt::print("not used  {}\n", reason);
  fmt::print("compiler  {}\n", context.compiler());

  const std::vector<TuningRow>& rows = context.tuning().rows;
  const auto ours = std::count_if(rows.begin(), rows.end(),
                                  [&](const TuningRow& row) { return row.device == device.name; });
  fmt::print("kernels   {} configs\ntuning    {} rows for this device, of {}\n", catalogue(device).size(),
             ours, rows.size());
  const std::filesystem::path& cache = context.cache_directory();
  fmt::print("cache     {}{}\n", cache.empty() ? "none" : cache.string(),
             !cache.empty() && can_write_in(cache)
                 ? ""
                 : " (not writable, so new kernels are compiled in each process)");
  return 0;
}

int selftest(const SelftestArguments& arguments, const ProblemForm& form, const ContextOptions& where) {
  const Context context(where);
  std::vector<Config> configs =
      arguments.all ? catalogue(context.device()) : sample(catalogue(context.device()));
  if (const std::optional<Config> forced = form.forced()) configs = {*forced};

  const auto progress = [](std::size_t done, std::size_t total) { show_progress("checked", done, total); };
  int failed = 0;
  const verify::Scope scope{arguments.small,
                            form.weights.empty() ? std::nullopt : std::optional(form.problem(1, 1, 128).b)};
  const std::vector<verify::Verdict> verdicts = verify::selftest(context, configs, scope, progress);
  if (verdicts.empty())
    fail(ErrorKind::argument, "selftest: none of these configs takes {} weights on {}", form.weights,
         context.device().name);
  for (const verify::Verdict& verdict : verdicts) {
    fmt::print("{:<5}{} ({} calls)\n", verdict.faults.empty() ? "ok" : "FAIL", name_of(verdict.config),
               verdict.calls);
    for (const std::string& fault : verdict.faults) fmt::print("     {}\n", fault);
    failed += verdict.faults.empty() ? 0 : 1;
  }
  fmt::print("{}: {} configs passed, {} failed\n", context.device().name, std::ssize(verdicts) - failed,
             failed);
  return failed == 0 ? 0 : 1;
}

}  // namespace matmux::cli
