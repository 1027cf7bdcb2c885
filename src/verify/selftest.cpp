#include "verify/selftest.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "plan/passes.hpp"
#include "verify/supported_types.hpp"

namespace matmux::verify {
namespace {

constexpr Values kIntegers = Values::small_integers;
constexpr std::size_t kConfigsAFeature = 12;

struct Exercise {
  Case spec;
  bool is_for_every_config = false;  ///< otherwise for a spread of them, since each means another kernel
  int planes = 0;
  bool repack = false;
};

std::vector<Exercise> exercises(bool small) {
  using enum DType;
  using enum Scaling;
  // K = 8100 cuts into any catalogue split and wraps every ring; the short Ks end inside the first lap.
  std::vector<Exercise> all = {
      {{.m = 1, .n = 8, .k = 1, .values = kIntegers}, true},
      {{.m = 13, .n = 296, .k = 8100, .values = kIntegers}, true},
      {{.m = 267, .n = 280, .k = 1001}, true},
      {{.m = 37, .n = 131, .k = 8100, .c_type = f32, .c = {.packed = true, .offset = 1}}, true},
      // Some tiles fit only where there is no promotion.
      {{.m = 131, .n = 272, .k = 4050, .a_type = bf16, .values = kIntegers}, true},
      {{.m = 70,
        .n = 264,
        .k = 4050,
        .a_type = f16,
        .bias = f16,
        .activation = Activation::gelu,
        .a = {.transposed = true},
        .b = {}}},
      {{.m = 150, .n = 260, .k = 8100, .a_type = i8, .c_type = i32}},
      {{.m = 66, .n = 140, .k = 2025, .a_type = f32}},
      {{.m = 66, .n = 140, .k = 2025, .a_type = f32, .tf32 = true}},
      {{.m = 140,
        .n = 264,
        .k = 8100,
        .b_type = e5m2,
        .scale_a = line,
        .scale_b = line,
        .bias = bf16,
        .residual = bf16,
        .residual_is_c = true}},
      {{.m = 140, .n = 576, .k = 8100, .values = kIntegers, .scale_a = block, .scale_b = block}},
      {{.m = 267,
        .n = 296,
        .k = 4050,
        .values = kIntegers,
        .scale_a = block,
        .scale_b = block,
        .extras = {.transposed = true}}},
      {{.m = 267, .n = 400, .k = 4050, .c_type = e5m2, .scale_a = line, .scale_b = line}},
      {{.m = 45,
        .n = 512,
        .k = 8100,
        .a_type = i8,
        .scale_a = block,
        .scale_b = block,
        .activation = Activation::swiglu}},
      {{.m = 135,
        .n = 416,
        .k = 8100,
        .c_type = e4m3,
        .bias = f32,
        .activation = Activation::swiglu,
        .out_scale = tensor,
        .fast_accum = true}},
      {{.m = 20,
        .n = 72,
        .k = 16300,
        .values = kIntegers,
        .scale_a = line,
        .activation = Activation::relu,
        .residual = f32},
       false,
       2},
      {{.m = 70, .n = 141, .k = 8101, .values = kIntegers, .a = {.packed = true}, .b = {.packed = true}},
       false,
       0,
       true},
  };
  const Packing int4 = packing_of(Format::int4);
  all.insert(all.end(),
             {{{.m = 13, .n = 296, .k = 8130, .a_type = bf16, .values = kIntegers, .packing = int4}, true},
              {{.m = 267, .n = 410, .k = 4090, .a_type = bf16, .packing = int4}, true},
              {{.m = 150,
                .n = 280,
                .k = 8100,
                .values = kIntegers,
                .scale_a = line,
                .packing = packing_of(Format::int4, 128, f16, true)}},
              {{.m = 70,
                .n = 141,
                .k = 4050,
                .a_type = f16,
                .bias = f16,
                .residual = f16,
                .packing = packing_of(Format::int4, 32, f32, true)}},
              {{.m = 135,
                .n = 416,
                .k = 8100,
                .a_type = bf16,
                .bias = bf16,
                .activation = Activation::swiglu,
                .packing = packing_of(Format::mxfp4)}},
              {{.m = 45,
                .n = 264,
                .k = 8100,
                .a_type = f16,
                .values = kIntegers,
                .packing = packing_of(Format::nvfp4)},
               false,
               2},
              {{.m = 140,
                .n = 272,
                .k = 8128,
                .a_type = bf16,
                .values = kIntegers,
                .packing = packing_of(Format::lossless)}},
              {{.m = 140,
                .n = 264,
                .k = 8100,
                .a_type = bf16,
                .b_type = e4m3,
                .values = kIntegers,
                .scale_b = line}},
              {{.m = 20, .n = 264, .k = 8100, .a_type = f16, .b_type = i8, .scale_b = line}}});
  if (!small) {
    all.push_back(
        {{.m = 2100, .n = 4624, .k = 320, .a_type = bf16, .values = kIntegers, .packing = int4}, true});
    // Full boxes, several waves and several bands.
    all.push_back({{.m = 9, .n = 33000, .k = 2000, .values = kIntegers}, true});
    all.push_back({{.m = 2100, .n = 2312, .k = 700, .values = kIntegers}, true});
    all.push_back({{.m = 2100,
                    .n = 2312,
                    .k = 300,
                    .values = kIntegers,
                    .scale_a = block,
                    .scale_b = line,
                    .bias = bf16,
                    .residual = bf16,
                    .extras = {.transposed = true}}});
    all.push_back(
        {{.m = 2100, .n = 2312, .k = 300, .c_type = f32, .scale_a = line, .scale_b = line, .bias = f32}});
    all.push_back({{.m = 2100,
                    .n = 4624,
                    .k = 300,
                    .a_type = bf16,
                    .scale_a = line,
                    .activation = Activation::swiglu,
                    .residual = f32}});
  }
  return all;
}

struct Entry {
  Verdict* verdict;
  Problem problem;
};

std::vector<Entry> entries_for(const Exercise& exercise, std::size_t number, const Trial& trial,
                               std::vector<Verdict>& verdicts, const Device& device) {
  const std::vector<Config> every = catalogue(device), meant = catalogue(device, trial.problem().mainloop());
  const auto is_among = [](const std::vector<Config>& configs, const Config& config) {
    return std::ranges::find(configs, config) != configs.end();
  };
  std::vector<Entry> entries;
  for (Verdict& verdict : verdicts) {
    // A config that is meant for other main loops would be one more kernel to compile, which no plan uses.
    const bool is_meant_for_others = !is_among(meant, verdict.config) && is_among(every, verdict.config);
    if (is_meant_for_others) continue;
    const Config config{verdict.config.family, verdict.config.tiling, exercise.planes,
                        exercise.repack && !reads_any_layout(device)};
    Entry entry{&verdict, trial.problem({.config = exercise.is_for_every_config ? verdict.config : config})};
    if (has_kernel(entry.problem, device)) entries.push_back(std::move(entry));
  }
  const std::size_t apart = exercise.is_for_every_config ? 1 : ceil_div(entries.size(), kConfigsAFeature);
  std::size_t position = number;
  std::erase_if(entries, [&](const Entry& entry) {
    return position++ % apart != 0 && backend_of(entry.verdict->config.family) == "sm90";
  });
  return entries;
}

}  // namespace

std::vector<Verdict> selftest(const Context& context, const std::vector<Config>& configs, bool small,
                              const std::function<void(std::size_t, std::size_t)>& progress) {
  constexpr std::array levels{Pdl::off, Pdl::on, Pdl::at_beginning, Pdl::no_wait};
  std::vector<Verdict> verdicts(configs.size());
  for (std::size_t i = 0; i < configs.size(); ++i) verdicts[i].config = configs[i];

  const std::vector<Exercise> all = exercises(small);
  for (std::size_t number = 0; number < all.size(); ++number) {
    if (!supports_weight(context.device(), all[number].spec)) continue;
    Trial trial(context, with_supported_types(all[number].spec, context.device()));
    const std::vector<Entry> entries = entries_for(all[number], number, trial, verdicts, context.device());
    std::vector<Problem> problems(entries.size());
    for (std::size_t i = 0; i < entries.size(); ++i) problems[i] = entries[i].problem;
    context.prepare(problems);

    for (const auto& [verdict, problem] : entries) {
      const Options options{.pdl = levels[verdict->calls % levels.size()],
                            .constant_b = verdict->calls % 3 != 0,
                            .config = problem.config};
      if (const auto fault = trial.run(options))
        verdict->faults.push_back(fmt::format("{}: {}", describe(problem), *fault));
      ++verdict->calls;
    }
    if (progress) progress(number + 1, all.size());
  }
  for (Verdict& verdict : verdicts) {
    if (verdict.calls == 0) verdict.faults.emplace_back("it serves none of the test's shapes on this device");
  }
  return verdicts;
}

}  // namespace matmux::verify
