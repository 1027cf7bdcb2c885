#include "matmux/precompile.hpp"

#include <map>
#include <mutex>
#include <utility>

#include "backend/cuda/nvrtc.hpp"
#include "backend/cuda/source.hpp"
#include "backend/hip/backend.hpp"
#include "backend/hip/compilers.hpp"
#include "backend/hip/source.hpp"
#include "jit/cache.hpp"
#include "support/fail.hpp"
#include "support/parallel.hpp"

namespace matmux {

std::vector<Problem> catalogue_problems(const Device& device, const Problem& like) {
  std::vector<Problem> problems;
  for (const Candidate& candidate : plan(like, device, {}).candidates) {
    if (!candidate.refusal.empty()) continue;
    Config config = candidate.config;
    problems.emplace_back(like).config = config;
    // AMD's kernels split K only into planes, so a small M needs the ones that fill and add those.
    if (device.platform == Platform::hip && std::exchange(config.planes, 1) == 0)
      problems.emplace_back(like).config = config;
  }
  return problems;
}

std::size_t precompile(const Device& device, std::span<const Problem> problems,
                       const std::filesystem::path& directory,
                       const std::function<void(std::size_t, std::size_t)>& progress) {
  if (directory.empty()) fail(ErrorKind::argument, "precompile: the directory's path is empty");
  // Metal compiles only on the Mac that will run the kernel, and keeps a cache of its own.
  if (device.platform == Platform::cpu || device.platform == Platform::metal) return 0;

  std::map<std::string, jit::Source> distinct;
  const bool is_amd = device.platform == Platform::hip;
  const auto add = [&](const Problem& problem) {
    const jit::KernelSources sources =
        (is_amd ? hip::kernel_sources : cuda::kernel_sources)(problem, plan(problem, device), device);
    for (const std::optional<jit::Source>& source : {sources.repack, sources.product, sources.reducer}) {
      if (source) distinct.try_emplace(source->text, *source);
    }
  };
  for (const Problem& problem : problems) add(problem);
  for (const Question& question : is_amd ? hip::kQuestions : std::span<const Question>{})
    add(question.problem());

  const jit::Compiler& compiler = is_amd ? hip::compiler_for(device.architecture) : cuda::nvrtc();
  const jit::Cache cache(directory, jit::Cache::Saving::required);
  std::mutex mutex;
  std::size_t done = 0;
  std::string slowdowns;
  parallel_for(std::ssize(distinct), [&](std::int64_t index) {
    const jit::Source& source = std::next(distinct.begin(), index)->second;
    const jit::Compiled compiled = cache.get(source, compiler);
    const std::lock_guard lock(mutex);
    if (!compiled.slowdown.empty()) slowdowns += fmt::format("{}: {}", source.entry, compiled.slowdown);
    if (progress) progress(++done, distinct.size());
  });
  if (!slowdowns.empty()) {
    fail(ErrorKind::device, "precompile: all kernels were saved, but {} made these slow:\n{}",
         compiler.identity(), slowdowns);
  }
  return distinct.size();
}

}  // namespace matmux
