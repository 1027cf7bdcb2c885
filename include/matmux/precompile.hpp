#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <span>
#include <vector>

#include "matmux/plan.hpp"

namespace matmux {

/// One forced problem for each config that can serve `like`. A kernel does not depend on M, N or K, so a
/// problem with a long K stands for all that have its types, layouts and steps.
std::vector<Problem> catalogue_problems(const Device& device, const Problem& like);

/// Compiles the problems' kernels into a cache directory, with no GPU, and returns how many distinct kernels
/// that is. `progress(done, total)` is called from one thread at a time. A kernel that spills registers or
/// whose wgmma the compiler serialised is an error here, as is a directory that cannot be written.
std::size_t precompile(const Device& device, std::span<const Problem> problems,
                       const std::filesystem::path& directory,
                       const std::function<void(std::size_t, std::size_t)>& progress = {});

}  // namespace matmux
