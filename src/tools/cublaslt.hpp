#pragma once

#include <vector>

#include "timing/workload.hpp"

namespace matmux::tools {

struct VendorLibrary {
  std::string name;
  /// The algorithms that its heuristic proposes for operands like these, with these very scales. It may have
  /// none.
  std::function<std::vector<timing::Product>(const timing::Operands&)> proposals;
};

/// The peer on NVIDIA cards, in the same accumulation mode as ours. It takes products with no epilogue, and
/// runs on the first visible GPU. Group scales must be contiguous along M, and block scales along K. Throws
/// if the library is missing.
VendorLibrary cublaslt(const Context& context);

}  // namespace matmux::tools
