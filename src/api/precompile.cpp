#include "matmux/precompile.hpp"

#include <map>
#include <mutex>

#include "backend/cuda/backend.hpp"
#include "backend/cuda/nvrtc.hpp"
#include "backend/cuda/source.hpp"
#include "backend/hip/backend.hpp"
#include "backend/hip/compilers.hpp"
#include "backend/hip/source.hpp"
#include "jit/cache.hpp"
#include "plan/sm100.hpp"
#include "support/fail.hpp"
#include "support/parallel.hpp"

namespace matmux {
namespace {

/// What a back end would compile with, and what it compiles as it opens.
struct Toolchain {
  decltype(&cuda::kernel_sources) sources;
  const jit::Compiler& compiler;
  std::span<const Question> questions;
};

Toolchain toolchain_for(const Device& device) {
  if (device.platform == Platform::hip)
    return {hip::kernel_sources, hip::compiler_for(device.architecture), hip::kQuestions};
  return {cuda::kernel_sources, cuda::nvrtc(),
          sm100::runs_on(device) ? cuda::kBlackwellQuestions : std::span<const Question>{}};
}

/// Where a family splits K only into planes, a small M needs the kernels that fill and add those. This is the
/// fewest planes that bring them.
int planes_to_compile(const Config& config, const Problem& like) {
  if (config.family == Family::cdna_tiled) return 1;
  const bool can_split = like.k > config.tiling.k && like.split_k.value_or(2) > 1;
  return config.family == Family::sm100_persistent && can_split ? 2 : 0;
}

}  // namespace

std::vector<Problem> catalogue_problems(const Device& device, const Problem& like) {
  std::vector<Problem> problems;
  for (const Candidate& candidate : plan(like, device, {}).candidates) {
    if (!candidate.refusal.empty()) continue;
    Config config = candidate.config;
    problems.emplace_back(like).config = config;
    if (const int planes = planes_to_compile(config, like); planes > 0 && config.planes == 0) {
      config.planes = planes;
      problems.emplace_back(like).config = config;
    }
  }
  return problems;
}

std::size_t precompile(const Device& device, std::span<const Problem> problems,
                       const std::filesystem::path& directory,
                       const std::function<void(std::size_t, std::size_t)>& progress,
                       const std::function<void(std::string_view)>& slowed) {
  if (directory.empty()) fail(ErrorKind::argument, "precompile: the directory's path is empty");
  // Metal compiles only on the Mac that will run the kernel, and keeps a cache of its own.
  if (device.platform == Platform::cpu || device.platform == Platform::metal) return 0;

  std::map<std::string, jit::Source> distinct;
  const Toolchain toolchain = toolchain_for(device);
  const auto add = [&](const Problem& problem) {
    const jit::KernelSources sources = toolchain.sources(problem, plan(problem, device), device);
    for (const std::optional<jit::Source>& source : {sources.repack, sources.product, sources.reducer}) {
      if (source) distinct.try_emplace(source->text, *source);
    }
  };
  for (const Problem& problem : problems) add(problem);
  for (const Question& question : toolchain.questions) add(question.problem());

  const jit::Cache cache(directory, jit::Cache::Saving::required);
  std::mutex mutex;
  std::size_t done = 0;
  std::string slowdowns;
  parallel_for(std::ssize(distinct), [&](std::int64_t index) {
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

}  // namespace matmux
