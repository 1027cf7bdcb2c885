#include <algorithm>

#include "backend/cpu/kernels.hpp"
#include "support/parallel.hpp"

namespace matmux::cpu {
namespace {

template <PackPass kPass>
void run_pass(const PackParams& params) {
  constexpr std::int64_t items_a_task = 256;
  const std::int64_t items = params.items_per_matrix(kPass);
  const std::int64_t tasks = ceil_div(items, items_a_task);
  const auto run_task = [&](std::int64_t task) {
    const PackParams own = params;  // No store can alias this copy, so its fields stay in registers.
    const Packer packer(own, task / tasks);
    const std::int64_t first = task % tasks * items_a_task;
    for (std::int64_t item = first; item < std::min(first + items_a_task, items); ++item)
      packer.run<kPass>(item);
  };
  parallel_for(params.matrices * tasks, run_task, params.matrices * tasks > 1);
}

}  // namespace

void pack(PackPass pass, const PackParams& params) {
  switch (pass) {
    using enum PackPass;
    case find_peak: return run_pass<find_peak>(params);
    case quantize: return run_pass<quantize>(params);
    case lay_out: return run_pass<lay_out>(params);
    case restore: return run_pass<restore>(params);
    case count_exceptions: return run_pass<count_exceptions>(params);
    case compress: return run_pass<compress>(params);
    case copy: return run_pass<copy>(params);
    case unpack: return run_pass<unpack>(params);
  }
}

}  // namespace matmux::cpu
