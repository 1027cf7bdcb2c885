#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <span>
#include <vector>

#include "matmux/moe.hpp"
#include "matmux/plan.hpp"

namespace matmux {

/// One forced problem for each config that can serve `like`. A kernel does not depend on M, N or K, so a
/// problem with a long K stands for all that have its types, layouts and steps.
std::vector<Problem> catalogue_problems(const Device& device, const Problem& like);

/// Compiles the problems' kernels into a cache directory, with no GPU, and returns how many distinct kernels
/// that is. A directory that cannot be written is an error. So is a kernel that spills registers or whose
/// wgmma the compiler serialised, unless there is a `slowed` to take its name. The callbacks are called from
/// one thread at a time.
std::size_t precompile(const Device& device, std::span<const Problem> problems,
                       const std::filesystem::path& directory,
                       const std::function<void(std::size_t done, std::size_t total)>& progress = {},
                       const std::function<void(std::string_view kernel)>& slowed = {});

/// The same for every kernel that a layer like this one could launch, at any number of tokens and with any
/// tuning rows.
std::size_t precompile(const Device& device, const MoeProblem& like, const std::filesystem::path& directory,
                       const std::function<void(std::size_t done, std::size_t total)>& progress = {},
                       const std::function<void(std::string_view kernel)>& slowed = {});

}  // namespace matmux
