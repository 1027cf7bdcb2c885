#pragma once

namespace matmux::cpu {

/// Up to so many rows, a kernel streams b where it lies. With more, it pays to copy b into panels first.
constexpr int kMostStreamedRows = 8;

/// The same for a packed b, which is decoded once for all the rows.
constexpr int kMostDecodedRows = 4;

/// Under batch invariance every tile takes outer products, in steps of this depth, whatever its config says.
constexpr int kInvariantDepth = 256;

}  // namespace matmux::cpu
