// The commands, apart from the parsing of their arguments. Each throws Error, or returns the exit status.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "matmux/matmux.hpp"

namespace matmux::cli {

/// Types, steps and kernel choice, as the flags give them.
struct Choice {
  std::string dtype;
  std::string out_dtype;
  std::string activation = "none";
  bool fast_accum = false;
  bool tf32 = false;
  std::string config;
  std::optional<int> split_k;
  // For the commands that have no files to learn these from.
  std::string scales = "tensor";
  bool has_bias = false;
  bool has_residual = false;
  bool b_is_k_by_n = false;

  /// e4m3 unless `dtype` says otherwise.
  [[nodiscard]] Problem problem(std::int64_t m, std::int64_t n, std::int64_t k) const {
    const DType input = dtype.empty() ? DType::e4m3 : parse_dtype(dtype);
    Steps steps{.token_scale = scales == "token",
                .channel_scale = scales == "token",
                .has_bias = has_bias,
                .activation = parse_activation(activation),
                .has_residual = has_residual};
    steps.out = out_dtype.empty() ? default_output(input, steps != Steps{} || scales == "block")
                                  : parse_dtype(out_dtype);
    const DType extras = size_of(steps.out) == 1 ? DType::bf16 : steps.out;
    if (has_bias) steps.bias = extras;
    if (has_residual) steps.residual = extras;
    Problem packed = Problem::packed(m, n, k, input, steps, b_is_k_by_n);
    packed.block_scaled = scales == "block";
    packed.fast_accum = fast_accum;
    packed.tf32 = tf32;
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
  std::string scale_a, scale_b, bias, residual, out_scale;
  std::string epilogue;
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
  std::string against = "vendor";
  double seconds = 0.1;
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
