#include "tools/plan_json.hpp"

#include <nlohmann/json.hpp>

namespace matmux::tools {

std::string plan_json(const Problem& problem, const Device& device, const Plan& chosen) {
  nlohmann::ordered_json candidates = nlohmann::ordered_json::array();
  for (const Candidate& candidate : chosen.candidates) {
    if (candidate.config == chosen.config) continue;
    nlohmann::ordered_json& entry = candidates.emplace_back();
    entry["kernel"] = name_of(candidate.config);
    if (candidate.refusal.empty()) {
      entry["estimated_us"] = candidate.estimated_us;
    } else {
      entry["refusal"] = candidate.refusal;
    }
  }
  const Tiling& tiling = chosen.config.tiling;
  const nlohmann::ordered_json all = {
      {"m", problem.m},
      {"n", problem.n},
      {"k", problem.k},
      {"dtype", name_of(problem.a.type)},
      {"out_dtype", name_of(problem.ops.out)},
      {"device", device.name},
      {"backend", backend_of(chosen.config.family)},
      {"source", name_of(chosen.source)},
      {"kernel", name_of(chosen.config)},
      {"spec", describe(chosen.spec)},
      {"family", name_of(chosen.config.family)},
      {"tile", {tiling.m, chosen.schedule.box_n, tiling.k}},
      {"split_k", chosen.config.splits()},
      {"scratch_bytes", chosen.scratch.bytes()},
      {"blocks", chosen.schedule.blocks},
      {"threads", chosen.schedule.threads},
      {"stages", chosen.schedule.stages},
      {"shared_bytes", chosen.schedule.shared_bytes},
      {"estimated_us", chosen.estimated_us},
      {"candidates", candidates},
  };
  return all.dump(2);
}

}  // namespace matmux::tools
