#include "matmux/config.hpp"

#include <algorithm>
#include <initializer_list>

#include "plan/family.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace matmux {
namespace {

constexpr int kLargestNumber = 65536;

/// Reads a word such as "cluster2x1" into `fields`, if it has that prefix and that many numbers.
bool read_numbers(std::string_view word, std::string_view prefix, std::initializer_list<int*> fields) {
  if (!word.starts_with(prefix)) return false;
  const auto parts = split(word.substr(prefix.size()), 'x');
  return std::equal(parts.begin(), parts.end(), fields.begin(), fields.end(),
                    [](std::string_view part, int* field) {
                      *field = parse_number<int>(part).value_or(0);
                      return *field >= 1 && *field <= kLargestNumber;
                    });
}

bool read_option(std::string_view word, Config& config) {
  Tiling& tiling = config.tiling;
  if (word == "swap") return tiling.swap = true;
  if (word == "turns") return tiling.turns = true;
  if (word == "repack") return config.repack = true;
  return read_numbers(word, "stages", {&tiling.stages}) ||
         read_numbers(word, "cluster", {&tiling.cluster_m, &tiling.cluster_n}) ||
         read_numbers(word, "split", {&tiling.split_k}) || read_numbers(word, "slices", {&tiling.slices}) ||
         read_numbers(word, "blocks", {&tiling.blocks_per_sm}) ||
         read_numbers(word, "planes", {&config.planes});
}

}  // namespace

std::string_view name_of(Family family) { return rules_of(family).name; }

std::string name_of(const Config& config) {
  const Tiling& t = config.tiling;
  std::string name = fmt::format("{}-{}x{}x{}", name_of(config.family), t.m, t.n, t.k);
  if (t.swap) name += "-swap";
  if (t.turns) name += "-turns";
  if (t.stages != 0) name += fmt::format("-stages{}", t.stages);
  if (t.cluster_m != 1 || t.cluster_n != 1) name += fmt::format("-cluster{}x{}", t.cluster_m, t.cluster_n);
  if (t.split_k != 1) name += fmt::format("-split{}", t.split_k);
  if (t.slices != 1) name += fmt::format("-slices{}", t.slices);
  if (t.blocks_per_sm != 1) name += fmt::format("-blocks{}", t.blocks_per_sm);
  if (config.planes != 0) name += fmt::format("-planes{}", config.planes);
  if (config.repack) name += "-repack";
  return name;
}

Config parse_config(std::string_view name) {
  const std::string lower = lowercase(trim(name));
  const auto words = split(lower, '-');
  const auto all = families();
  const auto rules = std::find_if(all.begin(), all.end(), [&](const auto& f) { return f.name == words[0]; });
  if (rules == all.end()) {
    fail(ErrorKind::argument, "config '{}': there is no kernel family '{}'", name, words[0]);
  }
  Config config{rules->family, {}};
  Tiling& t = config.tiling;
  if (words.size() < 2 || !read_numbers(words[1], "", {&t.m, &t.n, &t.k})) {
    fail(ErrorKind::argument, "config '{}': the family must be followed by a tile, as in -128x128x128", name);
  }
  for (const std::string_view word : std::span(words).subspan(2)) {
    if (!read_option(word, config)) {
      fail(ErrorKind::argument,
           "config '{}': '{}' is none of swap, turns, stagesN, clusterMxN, splitN, slicesN, blocksN, planesN "
           "and "
           "repack",
           name, word);
    }
  }
  return config;
}

}  // namespace matmux
