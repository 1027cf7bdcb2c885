// What the host and the kernels of an all-reduce share.
#pragma once

#include "matmux/device/common/epilogue.hpp"

namespace matmux::comm {

constexpr int kMostRanks = 8;  ///< on the paths where ranks map each other's memory
constexpr int kMostBlocks = 128;
constexpr int kThreads = 512;

/// A thread moves a "run" of so many bytes along a row at a time. In the buffers, rows are padded to whole
/// runs.
constexpr int kRunBytes = 16;

/// A signature is a hash of all that the ranks of a call must agree on.
constexpr int kSignatureBits = 24;

/// On the NCCL path, so many floats precede the terms, each holding one bit of the signature. If all ranks
/// made the same call, each adds up to zero or to the number of ranks.
constexpr int kHeaderFloats = 32;

MATMUX_FN constexpr float header_value(u32 signature, int index) { return float(signature >> index & 1); }

enum class Cause : u8 { none, missing, mismatch, nccl };

struct alignas(4) Fault {
  static constexpr u8 kUnknown = 0xff;

  Cause cause = Cause::none;
  u8 culprit = kUnknown;  ///< the rank that did not come, or came with another call
  u8 witness = kUnknown;  ///< the rank that saw it
  u8 unused = 0;
};

/// In the host's memory.
struct Report {
  u32 fault;      ///< the bits of a Fault
  u32 in_flight;  ///< the number of the call that is waiting for NCCL, or zero
};

/// The start of each rank's shared memory. It begins as zeros.
struct Control {
  /// Indexed by the call's parity, the barrier (opening or closing), the block and the sending rank. Each
  /// word holds the call's number above its signature.
  u64 arrivals[2][2][kMostBlocks][kMostRanks];
  /// The number of calls so far. Each block has its own copy, so that blocks need not synchronise. The count
  /// is kept on the GPU because the host does not see a graph's replays.
  u64 calls[kMostBlocks];
  u32 fault;
};

/// The part of c that one launch makes.
struct Piece {
  int row, col, rows, cols;
};

struct Params {
  u8* memory[kMostRanks];  ///< each rank's
  u8* multicast;           ///< all of them at once
  Report* report;
  u64 timeout_ns;
  int rank, ranks;
  u32 signature;
  // The next three are offsets into each rank's memory.
  u32 terms;           ///< under swiglu, all of the piece's gates, and then all of its ups
  u32 terms_when_odd;  ///< in calls of an odd number
  u32 results;
  Piece piece;
  Strided<const void> x;  ///< the whole of this rank's terms; null if they are in place already
  DType x_type;
  EpilogueParams epilogue;
};

/// The epilogue that follows a sum over ranks. Scales differ between ranks, so they come before it.
struct OpsAfterSum {
  static constexpr Specialization specialization = Specialization::full;
  static MATMUX_FN EpilogueOps of(const EpilogueParams& params) {
    EpilogueOps ops = params.ops;
    ops.token_scale = ops.channel_scale = false;
    return ops;
  }
};

}  // namespace matmux::comm
