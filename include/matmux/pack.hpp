// Packed weights: 4-bit formats, and lossless 12-bit BF16.
#pragma once

#include <optional>

#include "matmux/context.hpp"

namespace matmux {

/// A weight in the layout that the kernels read. That layout belongs to this release, and is not for storing.
struct PackedWeight {
  Buffer memory;
  std::size_t bytes = 0;
  /// (N,K), or a batch of them. It stays valid wherever the same bytes are, so `data` may be pointed at a
  /// copy that is aligned to 16 bytes. A lossless weight that does not compress is a plain view of BF16.
  ConstView view;

  /// What matmul() takes as b.
  [[nodiscard]] ConstView transposed() const { return view.transposed(); }
};

/// A 4-bit weight as checkpoints hold it. Bytes are viewed as DType::i8. Each view is a batch for several
/// experts.
template <class AnyView>
struct BasicCodes {
  /// (N, K/2) bytes, with even k in the low nibble.
  AnyView codes;
  /// (N, ceil(K/group)). BF16, FP16 or FP32 for int4; E8M0 bytes for mxfp4; E4M3 for nvfp4.
  AnyView scale;
  /// For int4: bytes from 0 to 15, in the shape of `scale`. Without them, every zero point is 8.
  std::optional<AnyView> zero{};
  /// For nvfp4: (1,N) in FP32. Strides of zero make it one number.
  std::optional<AnyView> global_scale{};
};

using Codes = BasicCodes<View>;
using ConstCodes = BasicCodes<ConstView>;

struct PackOptions {
  /// For int4, any multiple of 32, or K. The default is 128; mxfp4 has 32, and nvfp4 16.
  std::optional<std::int64_t> group{};
  Stream stream = nullptr;
  /// Where the result's memory comes from. Unlike scratch memory, it is kept as long as the result is.
  Allocator* allocator = nullptr;
};

// Both return when the device has finished, so they cannot be captured in a graph.

/// Rounds a BF16, FP16 or FP32 weight of (N,K) to the format's nearest values. `lossless` takes BF16.
PackedWeight pack(const ConstView& weight, Format format, const Context& context,
                  const PackOptions& options = {});

/// Takes a checkpoint's numbers unchanged.
PackedWeight pack_codes(const ConstCodes& checkpoint, Format format, const Context& context,
                        const PackOptions& options = {});

/// Writes a packed weight's values, as BF16, FP16 or FP32. Those of a lossless one are BF16, bit for bit.
void unpack(const View& weight, const ConstView& packed, const Context& context, Stream stream = nullptr);

/// Writes what pack_codes() takes. PackedForm says which views there must be, and of what type.
void unpack_codes(const Codes& checkpoint, const ConstView& packed, const Context& context,
                  Stream stream = nullptr);

/// The Packing of a format. Only int4 has a choice of the other three.
Packing packing_of(Format format, std::optional<std::int64_t> group = {}, DType scale_type = DType::bf16,
                   bool has_zeros = false);

std::string_view name_of(Format format);
Format parse_format(std::string_view name);

}  // namespace matmux
