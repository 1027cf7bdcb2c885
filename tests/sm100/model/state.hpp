// What Blackwell has in an SM, and the model in global memory.
#pragma once

#include "matmux/device/common/base.hpp"

namespace matmux::model {

constexpr u32 kLanes = 128;
constexpr u32 kCols = 512;
constexpr u32 kQueueLength = 32;

/// Each block is launched with a further thread for each lane, and those play its tensor cores.
constexpr u32 kCoreThreads = kLanes;

/// A tcgen05.mma, or with a size of zero a tcgen05.commit.
struct Command {
  u32 size;    ///< of an element
  u32 target;  ///< the sums, or the barrier
  u32 blocks;  ///< a mask
  u32 instruction, adds;
  u32 fingerprint;  ///< of the operands when it was issued
  u64 rows, cols;
};

struct Ledger {
  u32 issued, completed;
  u32 busy[kQueueLength];  ///< for each command, the columns that it will write: first << 16 | end
  u32 first_col, end_col;  ///< of the allocation
  u32 has_relinquished;
  u32 unread[4][kCols / 32];  ///< for each quarter of the lanes, a bit for each column
  u32 loads;
  u32 meeting, exited;  ///< threads
  u32 waits[32];        ///< for each warp: barrier | parity
};

struct Block {
  Ledger ledger;
  u32 rank, blocks, threads;
  u32 chore;      ///< what the core's first thread has decided
  u8 owed[1024];  ///< by each thread: see Owed
  Command queue[kQueueLength];
  float cells[kCols][kLanes];
};

struct Cluster {
  u32 running;  ///< blocks; zero while it is free
  Block blocks[2];
};

/// A cluster may move between SMs, so it claims its state when it starts. All zeros at first.
struct Pool {
  static constexpr u32 kSize = 160;

  Cluster clusters[kSize];
};

}  // namespace matmux::model
