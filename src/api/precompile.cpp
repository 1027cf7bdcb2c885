#include "matmux/precompile.hpp"

#include <climits>
#include <map>
#include <mutex>

#include "backend/cuda/backend.hpp"
#include "backend/cuda/nvrtc.hpp"
#include "backend/cuda/source.hpp"
#include "backend/hip/backend.hpp"
#include "backend/hip/compilers.hpp"
#include "backend/hip/source.hpp"
#include "jit/cache.hpp"
#include "plan/family.hpp"
#include "plan/sm100.hpp"
#include "support/fail.hpp"
#include "support/parallel.hpp"

namespace matmux {
namespace {

/// What a back end would compile with, and what it compiles as it opens.
struct Toolchain {
  decltype(&cuda::kernel_sources) sources;
  const jit::Compiler& compiler;
  std::span<const KnownAnswer> known_answers;
};

Toolchain toolchain_for(const Device& device) {
  if (device.platform == Platform::hip)
    return {hip::kernel_sources, hip::compiler_for(device.architecture), hip::kKnownAnswers};
  return {cuda::kernel_sources, cuda::nvrtc(device.architecture),
          sm100::runs_on(device) ? cuda::kBlackwellKnownAnswers : std::span<const KnownAnswer>{}};
}

/// The same config with K cut into planes, if the planner could ever pick that. All counts from 2 up share
/// their kernels, so this takes the first that leaves no split of this K empty.
std::optional<Config> in_planes(Config config, const Problem& like) {
  constexpr int most_tried = 16;
  const FamilyRules& rules = rules_of(config.family);
  if (rules.k_tile == nullptr || like.grouping != Grouping::none || like.batch_invariant) return std::nullopt;
  const std::int64_t k_tiles = ceil_div(like.k, rules.k_tile(config.tiling, like));
  for (config.planes = 2; config.planes <= most_tried; ++config.planes) {
    if (config.splits() > like.split_k.value_or(INT_MAX)) break;
    if (split_count(k_tiles, config.splits()) == config.splits()) return config;
  }
  return std::nullopt;
}

/// `passes` are further kernels, which are no product's own.
std::size_t compile_all(const Device& device, std::span<const Problem> problems,
                        std::span<const jit::Source> passes, const std::filesystem::path& directory,
                        const std::function<void(std::size_t, std::size_t)>& progress,
                        const std::function<void(std::string_view)>& slowed) {
  if (directory.empty()) fail(ErrorKind::argument, "precompile: the directory's path is empty");
  // Metal compiles only on the Mac that will run the kernel, and keeps a cache of its own.
  if (device.platform == Platform::cpu || device.platform == Platform::metal) return 0;

  std::map<std::string, jit::Source> distinct;
  const Toolchain toolchain = toolchain_for(device);
  const auto add = [&](const Problem& problem) {
    const jit::KernelSources sources = toolchain.sources(problem, plan(problem, device), device);
    for (const std::optional<jit::Source>& source : sources.all()) {
      if (source) distinct.try_emplace(source->text, *source);
    }
  };
  for (const Problem& problem : problems) add(problem);
  for (const jit::Source& pass : passes) distinct.try_emplace(pass.text, pass);
  for (const KnownAnswer& known : toolchain.known_answers) add(known.problem());

  const jit::Cache cache(directory, jit::Cache::Saving::required);
  std::mutex mutex;
  std::size_t done = 0;
  std::string slowdowns;
  parallel_set_up(std::ssize(distinct), [&](std::int64_t index) {
    const jit::Source& source = std::next(distinct.begin(), index)->second;
    const jit::Compiled compiled = cache.get(source, toolchain.compiler);
    const std::lock_guard lock(mutex);
    if (!compiled.slowdown.empty()) {
      if (slowed)
        slowed(source.entry);
      else
        slowdowns += fmt::format("{}: {}", source.entry, compiled.slowdown);
    }
    if (progress) progress(++done, distinct.size());
  });
  if (!slowdowns.empty()) {
    fail(ErrorKind::device, "precompile: all kernels were saved, but {} made these slow:\n{}",
         toolchain.compiler.identity(), slowdowns);
  }
  return distinct.size();
}

}  // namespace

std::vector<Problem> catalogue_problems(const Device& device, const Problem& like) {
  std::vector<Problem> problems;
  for (const Candidate& candidate : plan(like, device, {}).candidates) {
    if (!candidate.refusal.empty()) continue;
    problems.emplace_back(like).config = candidate.config;
    if (const std::optional<Config> split = in_planes(candidate.config, like))
      problems.emplace_back(like).config = split;
  }
  return problems;
}

std::size_t precompile(const Device& device, std::span<const Problem> problems,
                       const std::filesystem::path& directory,
                       const std::function<void(std::size_t, std::size_t)>& progress,
                       const std::function<void(std::string_view)>& slowed) {
  return compile_all(device, problems, {}, directory, progress, slowed);
}

std::size_t precompile(const Device& device, const MoeProblem& like, const std::filesystem::path& directory,
                       const std::function<void(std::size_t, std::size_t)>& progress,
                       const std::function<void(std::string_view)>& slowed) {
  std::vector<Problem> problems;
  std::vector<jit::Source> passes;
  MoeProblem sorted = like.with_tokens(2);
  sorted.sorts = true;
  // One token goes unsorted wherever any number does, and the most tokens get a sorted copy wherever any do.
  for (const MoeProblem& layer : {like.with_tokens(1), sorted, sorted.with_tokens(like.most_tokens())}) {
    const MoePlan planned = plan(layer, device, {});
    const jit::Dialect dialect = cuda::dialect(device);
    for (const MoePlan::Product* product : {&planned.gate_up, &planned.down}) {
      problems.append_range(catalogue_problems(device, product->problem));
      if (product->quantization) passes.append_range(jit::quantize_sources(*product->quantization, dialect));
    }
    if (planned.sorts)
      passes.insert(passes.end(), {jit::route_source(dialect),
                                   jit::combine_source(like.down.a.type, planned.sum_ops, dialect)});
  }
  return compile_all(device, problems, passes, directory, progress, slowed);
}

}  // namespace matmux
