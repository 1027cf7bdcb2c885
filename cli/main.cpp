#include <fmt/format.h>

#include <CLI/CLI.hpp>

#include "cli/commands.hpp"
#include "cli/signals.hpp"

namespace matmux::cli {
namespace {

std::string target_names() {
  std::string names;
  for (const Target& known : targets()) names.append(names.empty() ? "" : ", ").append(known.name);
  return names;
}

/// Declares the commands. Only one runs, so they share the variables that their flags fill.
class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", fmt::format("matmux {}", version()));
    app_.require_subcommand(0, 1);
    declare_run();
    declare_explain();
    declare_timing();
    declare_machine();
  }

  int execute(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? 0 : kUsageStatus;
    }
    if (app_.get_subcommands().empty()) {
      fmt::print(stderr, "{}", app_.help());
      return kUsageStatus;
    }
    return status_;
  }

 private:
  static constexpr int kUsageStatus = 2;

  CLI::App* command(const std::string& name, const std::string& summary, std::function<int()> action) {
    return app_.add_subcommand(name, summary)->callback([this, action = std::move(action)] {
      status_ = action();
    });
  }

  void add_device(CLI::App* app) {
    app->add_option("--device", where_.device,
                    "auto, cpu, cuda, hip or metal; CUDA_ or HIP_VISIBLE_DEVICES picks among GPUs")
        ->check(CLI::IsMember({"auto", "cpu", "cuda", "hip", "metal"}, CLI::ignore_case).description(""));
  }

  void add_tuning(CLI::App* app) {
    app->add_option("--tuning", where_.tuning_table, "A table written by `tune`");
  }
  void add_config(CLI::App* app) {
    app->add_option("--config", form_.config, "Force a kernel, named as `explain` does");
  }

  void add_types(CLI::App* app, const std::string& input_help) {
    app->add_option("--dtype", form_.dtype, input_help);
    app->add_option("--out-dtype", form_.out_dtype, "bf16, f16, f32, an FP8 type, or i32 for i8");
    app->add_option("--activation", form_.activation,
                    "relu, gelu, gelu_tanh or silu; or gated: swiglu, geglu, geglu_tanh or swiglu_oai");
    app->add_option("--limit", form_.limit, "Clamp the gate and the up of a gated activation");
    app->add_flag("--interleaved", form_.interleaved, "Gates and ups alternate, and are not two halves");
    app->add_flag("--batch-invariant", form_.batch_invariant, "A row's bits depend on no other row");
    app->add_flag("--fast-accum", form_.fast_accum, "Let FP8 sums stay in the short accumulator");
    app->add_flag("--tf32", form_.tf32, "Let FP32 be rounded to TF32");
  }

  /// For a problem that has no files.
  void add_types(CLI::App* app) {
    add_types(app,
              "e4m3 (the default, but bf16 with --weights or --experts), e5m2, e4m3fnuz, e5m2fnuz, bf16, "
              "f16, f32 or i8");
    app->add_option("--scales", form_.scales, "tensor, channel, token (with channel) or block (with group)")
        ->transform(CLI::IsMember({"tensor", "channel", "token", "block"}, CLI::ignore_case).description(""));
    app->add_flag("--bias", form_.has_bias, "With a bias");
    app->add_flag("--residual", form_.has_residual, "With a residual");
    app->add_flag("--b-kn", form_.b_is_k_by_n, "b is stored (K,N), and not (N,K)");
    app->add_option("--weights", form_.weights, "int4, mxfp4, nvfp4, lossless, or an 8-bit type");
    app->add_option("--group", form_.group, "Of int4 weights; 128 by default");
    app->add_flag("--zero-points", form_.has_zero_points, "The int4 weights have zero points of their own");
    app->add_option("--scale-dtype", form_.scale_dtype, "Of int4's scales; by default the activations' type");
    add_groups(app);
  }

  void add_groups(CLI::App* app) {
    app->add_option("--batch", form_.batch, "So many products of M N K, in one launch");
    app->add_option("--offsets", form_.offsets, "So many matrices of b, whose groups have M rows in all");
    app->add_option("--counts", form_.counts, "So many products, of up to M rows each");
    app->add_option(
        "--experts", form_.experts,
        "A routed layer of so many experts; M N K are then its tokens, intermediate and hidden size");
    app->add_option("--top-k", form_.top_k, "The experts that each token goes to");
    app->add_option("--sorts", form_.sorts, "true or false: force whether the layer sorts its tokens");
    app->add_option("--down-config", form_.down_config,
                    "Force the layer's second product, as --config does its first");
  }

  void add_planning(CLI::App* app) {
    add_config(app);
    app->add_option("--split-k", form_.split_k, "The most pieces to cut K into");
    add_tuning(app);
    add_device(app);
  }

  void add_sweep(CLI::App* app) {
    CLI::Option* one = app->add_option("mnk", sweep_.mnk, "M N K of one problem")->expected(3);
    app->add_option("--m", sweep_.ms, "Values of M, such as 1,16,64")->delimiter(',')->excludes(one);
    app->add_option("--shape", sweep_.shapes, "Weights as NxK; by default those of Llama 8B and 405B")
        ->delimiter(',')
        ->excludes(one);
    add_types(app);
  }

  void declare_run() {
    CLI::App* app =
        command("run", "Multiply two files: C = activation(scale_a * scale_b * (A @ B) + bias) + residual",
                [this] { return run(run_, form_, where_); });
    app->add_option("A", run_.a, "(M,K), as FILE.npy or FILE.safetensors:NAME")->required();
    app->add_option("B", run_.b, "(K,N), likewise; or the codes of a checkpoint's 4-bit layer")->required();
    app->add_option("-o,--output", run_.output, "FILE.npy or FILE.safetensors[:NAME]")->required();
    app->add_flag("--transpose-b", run_.transpose_b, "B is stored (N,K), as checkpoints store weights");
    app->add_option("--group", form_.group, "Of a 4-bit B, where its tensors leave that open");
    app->add_option("--expert", run_.expert, "Which of a stack of 4-bit experts B is");
    app->add_option("--scale-a", run_.scale_a, "A number, or a tensor: one element, (M) or (M, K/128)");
    app->add_option("--scale-b", run_.scale_b,
                    "A number, or a tensor: one element, (N) or (K/128, N/128); transposed with B");
    app->add_option("--bias", run_.bias, "A tensor (N)");
    app->add_option("--residual", run_.residual, "A tensor of C's shape");
    app->add_option("--out-scale", run_.out_scale, "A number, or a tensor of one element");
    app->add_option("--epilogue", run_.epilogue, "On a GPU, a last step such as 'v * v + col'");
    add_types(
        app,
        "Convert the inputs, but for a 4-bit B, to e4m3, e5m2, e4m3fnuz, e5m2fnuz, bf16, f16, f32 or i8");
    add_planning(app);
  }

  void declare_explain() {
    CLI::App* app = command("explain", "Show the plan for a problem, and the candidates that lost",
                            [this] { return explain(explain_, form_, where_); });
    app->add_option("M", explain_.m)->required();
    app->add_option("N", explain_.n)->required();
    app->add_option("K", explain_.k)->required();
    CLI::Option* named = app->add_option("--target", explain_.target,
                                         "Plan not for this machine, but for one of " + target_names());
    app->add_flag("--json", explain_.json, "Print JSON");
    app->add_flag("--all", explain_.all, "List every candidate");
    add_types(app);
    add_planning(app);
    named->excludes("--device");
  }

  void declare_timing() {
    CLI::App* app = command("bench", "Time matmux beside the vendor's library",
                            [this] { return benchmark(sweep_, bench_, form_, where_); });
    add_sweep(app);
    app->add_option("--csv", bench_.csv, "Also write every time to this file");
    app->add_option("--against", bench_.against,
                    "vendor; divisor-rule, our kernel with the widest tile that divides N; or nothing")
        ->check(CLI::IsMember({"vendor", "divisor-rule", "nothing"}).description(""));
    app->add_option("--seconds", bench_.seconds, "The least time to spend on a point")
        ->check(CLI::Range(0.0, 60.0))
        ->capture_default_str();
    add_planning(app);

    app = command("tune", "Search for the fastest configs, and write a tuning table",
                  [this] { return tune(sweep_, tune_, form_, where_); });
    add_sweep(app);
    app->add_option("-o,--output", tune_.table, "The table to make or add to")->required();
    app->add_option("--shortlist", tune_.shortlist, "How many of the cost model's best to time")
        ->check(CLI::Range(1, 100000))
        ->capture_default_str();
    app->add_option("--log", tune_.log, "Also write every candidate's time to this file");
    add_device(app);
  }

  void declare_machine() {
    CLI::App* app = command("precompile", "Fill a kernel cache, with no GPU needed",
                            [this] { return fill_cache(target_, directory_, is_strict_, form_); });
    app->add_option("--target", target_, "One of " + target_names())->required();
    app->add_option("--dir", directory_, "The cache to fill")->required();
    app->add_flag("--strict", is_strict_, "Fail if a kernel spills registers or has serialised wgmma");
    add_types(app);

    app = command("info", "Show what was found on this machine, and why the rest was not",
                  [this] { return info(where_); });
    add_tuning(app);
    add_device(app);

    app = command("selftest", "Check every kernel family against a reference",
                  [this] { return selftest(selftest_, form_, where_); });
    app->add_flag("--all", selftest_.all, "Every config, and not a few of each family");
    app->add_flag("--small", selftest_.small, "Small shapes only, as for a sanitizer");
    app->add_option("--weights", form_.weights,
                    "Only int4, mxfp4, nvfp4, lossless, or an 8-bit type under 16 bits");
    add_config(app);
    add_device(app);
  }

  CLI::App app_{"matmux: matrix multiplication for LLM inference", "matmux"};
  int status_ = 0;
  ContextOptions where_;
  ProblemForm form_;
  RunArguments run_;
  ExplainArguments explain_;
  Sweep sweep_;
  BenchArguments bench_;
  TuneArguments tune_;
  SelftestArguments selftest_;
  std::filesystem::path directory_;
  std::string target_;
  bool is_strict_ = false;
};

}  // namespace
}  // namespace matmux::cli

int main(int argc, char** argv) {
  try {
    matmux::cli::clean_up_on_signals();
    return matmux::cli::CommandLine().execute(argc, argv);
  } catch (const std::bad_alloc&) {
    std::fputs("matmux: out of memory\n", stderr);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "matmux: %s\n", error.what());
  }
  return 1;
}
