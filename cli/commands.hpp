// The commands, apart from the parsing of their arguments. Each throws Error, or returns the exit status.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "matmux/matmux.hpp"

namespace matmux::cli {

/// Types and kernel choice, as text.
struct Choice {
  std::string dtype;
  std::string out_dtype;
  std::string config;
  std::optional<int> split_k;

  /// e4m3 unless `dtype` says otherwise.
  [[nodiscard]] Problem problem(std::int64_t m, std::int64_t n, std::int64_t k) const {
    const DType input = dtype.empty() ? DType::e4m3 : parse_dtype(dtype);
    Problem packed =
        Problem::packed(m, n, k, input, out_dtype.empty() ? default_output(input) : parse_dtype(out_dtype));
    packed.split_k = split_k;
    packed.config = forced();
    return packed;
  }

  [[nodiscard]] std::optional<Config> forced() const {
    return config.empty() ? std::nullopt : std::optional(parse_config(config));
  }
};

struct RunArguments {
  std::string a, b, output;
  bool transpose_b = false;
  std::string scale_a = "1";
  std::string scale_b;
};

struct ExplainArguments {
  std::int64_t m = 0, n = 0, k = 0;
  std::string target;
  bool json = false;
  bool all = false;
};

/// The problems to time: every M on every shape.
struct Sweep {
  std::vector<std::int64_t> mnk;  ///< one problem, in place of the rest
  std::vector<std::int64_t> ms;
  std::vector<std::string> shapes;
};

struct BenchArguments {
  std::filesystem::path csv;
  bool against_rule = false;
};

struct TuneArguments {
  std::filesystem::path table;
  std::filesystem::path log;
  std::size_t shortlist = 24;
};

struct SelftestArguments {
  bool all = false;
  bool small = false;
};

int run(const RunArguments& arguments, const Choice& choice, const ContextOptions& where);
int explain(const ExplainArguments& arguments, const Choice& choice, const ContextOptions& where);
int benchmark(const Sweep& sweep, const BenchArguments& arguments, const Choice& choice,
              const ContextOptions& where);
int tune(const Sweep& sweep, const TuneArguments& arguments, const Choice& choice,
         const ContextOptions& where);
int fill_cache(const std::string& target_name, const std::filesystem::path& directory, const Choice& choice);
int info(const ContextOptions& where);
int selftest(const SelftestArguments& arguments, const Choice& choice, const ContextOptions& where);

}  // namespace matmux::cli
