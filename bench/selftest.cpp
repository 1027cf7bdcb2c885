#include "bench/selftest.hpp"

#include <fmt/format.h>

#include <array>

#include "bench/trial.hpp"

namespace matmux::bench {
namespace {

std::vector<Case> cases(bool small) {
  constexpr Values integers = Values::small_integers;
  // K = 8100 cuts into any catalogue split and wraps every ring; the short Ks end inside the first lap.
  std::vector<Case> all = {
      {.m = 1, .n = 8, .k = 1, .values = integers},
      {.m = 13, .n = 296, .k = 8100, .values = integers},
      {.m = 267, .n = 280, .k = 1001},
      {.m = 70, .n = 264, .k = 8100, .c_type = DType::f16},
      {.m = 131, .n = 277, .k = 8100, .c_type = DType::f32, .values = integers},
      {.m = 37, .n = 131, .k = 8100, .c = {.packed = true, .offset = 1}},
  };
  if (!small) {
    // Full boxes, several waves and several bands.
    all.push_back({.m = 9, .n = 33000, .k = 2000, .values = integers});
    all.push_back({.m = 2100, .n = 2312, .k = 700, .values = integers});
  }
  return all;
}

bool serves(const Problem& problem, const Device& device) {
  try {
    plan(problem, device);
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

std::vector<Verdict> selftest(const Context& context, const std::vector<Config>& configs, bool small,
                              const std::function<void(std::size_t, std::size_t)>& progress) {
  constexpr std::array levels{Pdl::off, Pdl::on, Pdl::at_beginning, Pdl::no_wait};
  std::vector<Verdict> verdicts;
  verdicts.reserve(configs.size());
  for (const Config& config : configs) verdicts.push_back({config, 0, {}});

  const std::vector<Case> all = cases(small);
  std::size_t done = 0;
  for (const Case& spec : all) {
    Trial trial(context, spec);
    std::vector<Problem> problems;
    problems.reserve(configs.size());
    for (const Config& config : configs) problems.push_back(trial.problem({.config = config}));
    std::erase_if(problems, [&](const Problem& problem) { return !serves(problem, context.device()); });
    context.prepare(problems);

    auto next = problems.begin();
    for (Verdict& verdict : verdicts) {
      if (next != problems.end() && next->config == verdict.config) {
        const Options options{.pdl = levels[verdict.calls % levels.size()],
                              .constant_b = verdict.calls % 3 != 0,
                              .config = verdict.config};
        if (const auto fault = trial.run(options))
          verdict.faults.push_back(fmt::format("{}: {}", describe(*next), *fault));
        ++verdict.calls;
        ++next;
      }
      if (progress) progress(++done, all.size() * configs.size());
    }
  }
  for (Verdict& verdict : verdicts) {
    if (verdict.calls == 0) verdict.faults.emplace_back("it serves none of the test's shapes on this device");
  }
  return verdicts;
}

}  // namespace matmux::bench
