// The commands, apart from the parsing of their arguments. Each throws Error, or returns the exit status.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "timing/suite.hpp"
#include "tools/problem_form.hpp"

namespace matmux::cli {

using tools::ProblemForm;

struct RunArguments {
  std::string a, b, output;
  bool transpose_b = false;
  std::string scale_a, scale_b, bias, residual, out_scale;
  std::string epilogue;
  std::optional<std::int64_t> expert;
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
  std::size_t shortlist = TuneOptions{}.shortlist;
};

struct SelftestArguments {
  bool all = false;
  bool small = false;
};

int run(const RunArguments& arguments, const ProblemForm& form, const ContextOptions& where);
int explain(const ExplainArguments& arguments, const ProblemForm& form, const ContextOptions& where);
int benchmark(const Sweep& sweep, const BenchArguments& arguments, const ProblemForm& form,
              const ContextOptions& where);
int tune(const Sweep& sweep, const TuneArguments& arguments, const ProblemForm& form,
         const ContextOptions& where);
int fill_cache(const std::string& target_name, const std::filesystem::path& directory, bool is_strict,
               const ProblemForm& form);
int info(const ContextOptions& where);
int selftest(const SelftestArguments& arguments, const ProblemForm& form, const ContextOptions& where);

}  // namespace matmux::cli
