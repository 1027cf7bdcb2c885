#include "tools/plan_json.hpp"

#include <nlohmann/json.hpp>

namespace matmux::tools {

namespace {

nlohmann::ordered_json json_of(const Problem& problem, const Device& device, const Plan& chosen) {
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
  return {
      {"m", problem.m},
      {"n", problem.n},
      {"k", problem.k},
      {"dtype", name_of(problem.a.type)},
      {"kind", TuningRow::kind_of(problem)},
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
}

}  // namespace

std::string plan_json(const Problem& problem, const Device& device, const Plan& chosen) {
  return json_of(problem, device, chosen).dump(2);
}

std::string plan_json(const MoeProblem& layer, const Device& device, const MoePlan& chosen) {
  const nlohmann::ordered_json all = {
      {"tokens", layer.gate_up.m},
      {"experts", layer.experts},
      {"top_k", layer.top_k},
      {"device", device.name},
      {"sorts", chosen.sorts},
      {"scratch_bytes", chosen.scratch.bytes},
      {"estimated_us", chosen.estimated_us()},
      {"gate_up", json_of(chosen.gate_up.problem, device, chosen.gate_up.plan)},
      {"down", json_of(chosen.down.problem, device, chosen.down.plan)},
  };
  return all.dump(2);
}

}  // namespace matmux::tools
