// The barrier between the blocks of the same index on all ranks. It also checks that the ranks made the same
// call, times out, and tells every rank of a fault.
#pragma once

#include "matmux/device/comm/runs.cuh"

namespace matmux::comm {

/// In PTX's model, a volatile access is a relaxed one at the scope of the system.
template <class T>
MATMUX_DEVICE volatile T& shared_word(T& word) {
  return word;
}

/// Only the first fault is kept, since later ones follow from it.
MATMUX_DEVICE void tell_host(Report& report, u32 fault) {
  if (shared_word(report.fault) == 0) shared_word(report.fault) = fault;
}

/// A call has an opening barrier, and may have a closing one. The constructor reads global memory, so under
/// PDL it must come after griddepcontrol.wait.
template <int kRanks, class Fabric>
class RankBarrier {
 public:
  MATMUX_DEVICE explicit RankBarrier(const Params& p)
      : p_(p),
        own_(control_of(p.rank)),
        call_(shared_word(own_.calls[blockIdx.x]) + 1),
        fault_(shared_word(own_.fault)) {}

  [[nodiscard]] MATMUX_DEVICE bool is_odd_call() const { return call_ % 2 != 0; }
  [[nodiscard]] MATMUX_DEVICE bool has_failed() const { return fault_ != 0; }

  /// open() and close() tell the whole block whether all ranks arrived. Set `publishes` if other ranks will
  /// read what this block has written, which needs a fence. Writes of earlier kernels need none.
  MATMUX_DEVICE bool open(bool publishes) {
    const bool all_came = sync(0, publishes);
    // Every block's call counter must advance, so block 0 updates those of the blocks that this grid does not
    // have.
    const bool is_absent = blockIdx.x == 0 && threadIdx.x >= gridDim.x && threadIdx.x < kMostBlocks;
    if (threadIdx.x == blockIdx.x || is_absent) own_.calls[threadIdx.x] = call_;
    return all_came;
  }

  MATMUX_DEVICE bool close(bool publishes) { return sync(1, publishes); }

 private:
  static constexpr int kPollsBetweenChecks = 64;

  MATMUX_DEVICE Control& control_of(int rank) const { return *reinterpret_cast<Control*>(p_.memory[rank]); }

  MATMUX_DEVICE bool sync(int round, bool publishes) {
    const bool had_failed = __syncthreads_or(has_failed());
    if (const int other = threadIdx.x; other < kRanks && !had_failed) {
      const u64 ticket = call_ << kSignatureBits | p_.signature;
      if (publishes) Fabric::publish();
      shared_word(control_of(other).arrivals[call_ % 2][round][blockIdx.x][p_.rank]) = ticket;
      fault_ = await(own_.arrivals[call_ % 2][round][blockIdx.x][other], ticket, other);
      // A rank that has timed out sets our fault word, and may then overwrite terms that we were still
      // reading. So the closing barrier checks that word again.
      if (round == 1 && !has_failed()) fault_ = shared_word(own_.fault);
    }
    if (has_failed()) spread();
    return !__syncthreads_or(has_failed());
  }

  /// Returns the fault, or zero.
  MATMUX_DEVICE u32 await(const u64& arrival, u64 ticket, int other) const {
    const auto fault = [&](Cause cause) { return same_bits<u32>(Fault{cause, u8(other), u8(p_.rank)}); };
    for (u64 start = 0;;) {
#pragma unroll 1
      for (int poll = 0; poll < kPollsBetweenChecks; ++poll) {
        u64 seen;
        asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(seen) : "l"(&arrival) : "memory");
        if (seen == ticket) return 0;
        if ((seen ^ ticket) >> kSignatureBits == 0) return fault(Cause::mismatch);
      }
      if (const u32 news = shared_word(own_.fault); news != 0) return news;
      u64 now;
      asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now));
      if (start == 0 || now < start) start = now;
      if (now - start > p_.timeout_ns) return fault(Cause::missing);
    }
  }

  MATMUX_DEVICE void spread() const {
    if (__ffs(__activemask()) - 1 != threadIdx.x % 32) return;
    tell_host(*p_.report, fault_);
    for (int rank = 0; rank < kRanks; ++rank) shared_word(control_of(rank).fault) = fault_;
    __threadfence_system();
  }

  const Params& p_;
  Control& own_;
  u64 call_;
  u32 fault_;
};

}  // namespace matmux::comm
