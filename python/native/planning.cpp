// The calls that are about shapes, and have no arrays.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <numeric>
#include <ranges>

#include "python/native/bindings.hpp"
#include "python/native/contexts.hpp"
#include "support/fail.hpp"
#include "tools/plan_json.hpp"
#include "tools/problem_form.hpp"

namespace matmux::python {
namespace {

using namespace nb::literals;
using Shapes = std::vector<std::pair<std::int64_t, std::int64_t>>;
using Sizes = std::vector<std::int64_t>;

constexpr std::size_t kMostProblems = std::size_t{1} << 22;

/// The keywords that say which types and steps a problem has.
tools::ProblemForm form_from(std::string_view operation, const nb::kwargs& form) {
  tools::ProblemForm problem_form;
  for (const auto [key, value] : form) {
    const std::string name = text_of(key);
    const auto read = [&, given = value](std::string_view wanted, auto& field) {
      if (name == wanted && !given.is_none() && !nb::try_cast(given, field))
        fail(ErrorKind::type, "{}: {} cannot be {}", operation, name, nb::repr(given).c_str());
      return name == wanted;
    };
    if (name == "dtype" || name == "out_dtype" || name == "scale_dtype") {
      if (!value.is_none())
        (name == "dtype"       ? problem_form.dtype
         : name == "out_dtype" ? problem_form.out_dtype
                               : problem_form.scale_dtype) = name_of(dtype_from(operation, name, value));
    } else if (!(read("scales", problem_form.scales) || read("bias", problem_form.has_bias) ||
                 read("residual", problem_form.has_residual) || read("activation", problem_form.activation) ||
                 read("weights", problem_form.weights) || read("group", problem_form.group) ||
                 read("b_kn", problem_form.b_is_k_by_n) || read("fast_accum", problem_form.fast_accum) ||
                 read("tf32", problem_form.tf32) || read("split_k", problem_form.split_k) ||
                 read("config", problem_form.config) || read("limit", problem_form.limit) ||
                 read("interleaved", problem_form.interleaved) ||
                 read("batch_invariant", problem_form.batch_invariant) ||
                 read("zero_points", problem_form.has_zero_points) || read("batch", problem_form.batch) ||
                 read("offsets", problem_form.offsets) || read("counts", problem_form.counts) ||
                 read("experts", problem_form.experts) || read("top_k", problem_form.top_k) ||
                 read("sorts", problem_form.sorts) || read("down_config", problem_form.down_config))) {
      fail(ErrorKind::type, "{}: there is no keyword '{}'", operation, name);
    }
  }
  return problem_form;
}

std::vector<tools::Size> sizes_from(std::string_view operation, const Shapes& pairs, const Sizes& ms) {
  if (pairs.size() * ms.size() > kMostProblems) {
    fail(ErrorKind::argument, "{}: the limit is {} problems, but there are {} shapes and {} values of m",
         operation, kMostProblems, pairs.size(), ms.size());
  }
  std::vector<timing::Shape> shapes;
  for (const auto& [n, k] : pairs) shapes.push_back({n, k});
  return tools::sizes_of(shapes, ms);
}

/// Python runs its signal handlers only when asked, and Ctrl-C's raises KeyboardInterrupt.
void raise_if_signalled() {
  const nb::gil_scoped_acquire locked;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

nb::object explain(std::int64_t m, std::int64_t n, std::int64_t k,
                   const std::optional<std::string>& target_name, nb::handle device, const nb::kwargs& form) {
  if (target_name && !device.is_none())
    fail(ErrorKind::argument, "explain: give a target or a device, but target is '{}' and device is '{}'",
         *target_name, text_of(device));
  const tools::ProblemForm described = form_from("explain", form);
  // With a target, the context only gathers the tuning rows, and need not wake a GPU.
  const Context context = target_name ? context_for({nb::device::cpu::value, 0}) : context_named(device);
  const Device& chip = target_name ? target(*target_name) : context.device();
  const auto json_for = [&](const auto& problem) {
    return tools::plan_json(problem, chip, plan(problem, chip, context.tuning()));
  };
  return nb::module_::import_("json").attr("loads")(
      described.is_layer() ? json_for(described.layer(m, n, k)) : json_for(described.problem(m, n, k)));
}

void prepare(const Shapes& shapes, const std::optional<Sizes>& ms, nb::handle device,
             const nb::kwargs& form) {
  constexpr std::int64_t default_largest_m = 16384;
  const auto every_m = std::views::iota(std::int64_t{1}, default_largest_m + 1) | std::ranges::to<Sizes>();
  const std::vector<tools::Size> sizes = sizes_from("prepare", shapes, ms.value_or(every_m));
  const tools::ProblemForm described = form_from("prepare", form);
  const Context context = context_named(device);
  const nb::gil_scoped_release unlocked;
  // In batches, between which Ctrl-C is noticed.
  for (std::span rest(sizes); !rest.empty(); raise_if_signalled()) {
    const std::size_t count = std::min<std::size_t>(rest.size(), default_largest_m);
    if (described.is_layer()) {
      matmux::prepare(described.layers(rest.first(count)), context);
    } else {
      context.prepare(described.problems(rest.first(count)));
    }
    rest = rest.subspan(count);
  }
}

std::size_t prepare_calls(const nb::callable& rehearse, nb::handle device, std::int64_t sample_rows,
                          std::int64_t most_rows, nb::handle show) {
  const Context context = context_named(device);
  const Rehearsal rehearsal;
  rehearse();
  const nb::gil_scoped_release unlocked;
  return rehearsal.prepare(context, sample_rows, most_rows, [&](std::size_t done, std::size_t total) {
    raise_if_signalled();
    const nb::gil_scoped_acquire locked;
    if (!show.is_none()) show(done, total);
  });
}

nb::list tune(const Shapes& shapes, const std::optional<Sizes>& ms,
              const std::optional<std::filesystem::path>& output, nb::handle device, const nb::kwargs& form) {
  const Context context = context_named(device);
  const tools::ProblemForm described = form_from("tune", form);
  const std::vector<tools::Size> sizes =
      sizes_from("tune", shapes, ms.value_or(described.tuning_ms(context.device())));
  nb::list rows;
  const auto adopt = [&](std::size_t, const TuningResult& found) {
    const TuningRow& row = found.row;
    if (!found.faults.empty())
      fail(ErrorKind::device, "tune: a config gave a wrong result: {}", found.faults.front());
    const nb::gil_scoped_acquire locked;
    use_tuning_rows({row});
    rows.append(nb::handle(reinterpret_cast<PyObject*>(&PyDict_Type))(
        "n"_a = row.n, "k"_a = row.k, "m_min"_a = row.m_min, "m_max"_a = row.m_max, "config"_a = row.config,
        "us"_a = row.microseconds));
  };
  {
    const nb::gil_scoped_release unlocked;
    const TuneOptions options{
        .table = output.value_or(""), .progress = adopt, .interrupt = raise_if_signalled};
    if (described.is_layer()) {
      matmux::tune(context, described.layers(sizes), options);
    } else {
      matmux::tune(context, described.problems(sizes), options);
    }
  }
  return rows;
}

}  // namespace

void bind_planning(nb::module_& module) {
  module.def(
      "explain", &explain, "m"_a, "n"_a, "k"_a, nb::kw_only(), "target"_a = nb::none(),
      "device"_a = nb::none(), "form"_a,
      "The plan for a problem, and the candidates that lost. With a target such as 'h100', it needs no GPU.");
  module.def(
      "prepare", &prepare, "shapes"_a, "m"_a = nb::none(), nb::kw_only(), "device"_a = nb::none(), "form"_a,
      "Compiles and loads the kernels for weights of these (N, K), by default for every M up to 16384.");
  module.def("prepare_calls", &prepare_calls, "rehearse"_a, "device"_a.none(), "sample_rows"_a, "most_rows"_a,
             "show"_a.none());
  module.def("tune", &tune, "shapes"_a, "m"_a = nb::none(), nb::kw_only(), "output"_a = nb::none(),
             "device"_a = nb::none(), "form"_a,
             "Measures the fastest configs for weights of these (N, K), and returns them. This process uses "
             "them from\n"
             "then on. With output, they are also added to that tuning table.");
}

}  // namespace matmux::python
