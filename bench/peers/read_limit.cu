// Streams a weight into shared memory, and does nothing with it. Two blocks fit on an SM, so each launch
// starts before the last one ends. No product can take less time.

constexpr unsigned kStages = 12;
constexpr unsigned kChunkBytes = 8 << 10;

extern "C" __global__ void read_limit(const char* weight, unsigned long long bytes) {
  extern __shared__ __align__(128) char ring[];
  __shared__ unsigned long long barriers[kStages];
  const auto shared = [](const void* address) { return unsigned(__cvta_generic_to_shared(address)); };
  for (auto& barrier : barriers) asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(shared(&barrier)));
  asm volatile("fence.mbarrier_init.release.cluster; griddepcontrol.launch_dependents;");
  unsigned long long policy;
  asm volatile("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));

  const unsigned chunks = (bytes / kChunkBytes + gridDim.x - 1 - blockIdx.x) / gridDim.x;
  for (unsigned chunk = 0; chunk < chunks + kStages; ++chunk) {
    const unsigned barrier = shared(&barriers[chunk % kStages]);
    if (chunk >= kStages) {
      asm volatile(
          "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again; "
          "}" ::"r"(barrier),
          "r"((chunk / kStages - 1) % 2));
    }
    if (chunk >= chunks) continue;
    const char* from = weight + (1ULL * chunk * gridDim.x + blockIdx.x) * kChunkBytes;
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "n"(kChunkBytes));
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
        "[%3], %4;" ::"r"(shared(ring + chunk % kStages * kChunkBytes)),
        "l"(from), "n"(kChunkBytes), "r"(barrier), "l"(policy));
  }
  asm volatile("griddepcontrol.wait;");
}
