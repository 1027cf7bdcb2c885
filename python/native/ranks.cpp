// A Communicator over an engine that is written in Python, and all_reduce.
#include "python/native/ranks.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cmath>
#include <cstring>

#include "python/native/arguments.hpp"
#include "python/native/bindings.hpp"

namespace matmux::python {
namespace {

using namespace nb::literals;

template <class Call>
void in_python(const Call& call) {
  const nb::gil_scoped_acquire locked;
  try {
    call();
  } catch (const nb::python_error& error) {
    fail(ErrorKind::device, "the process group raised {}", nb::repr(error.value()).c_str());
  }
}

/// The library copies an engine without the GIL, so the functions are shared, and not counted again.
Engine engine_of(int rank, int size, const nb::callable& all_gather, const nb::callable& all_reduce) {
  return {rank, size,
          [gather = std::make_shared<nb::callable>(all_gather)](std::span<const std::byte> own,
                                                                std::span<std::byte> all) {
            in_python([&] {
              const nb::bytes gathered((*gather)(nb::bytes(own.data(), own.size())));
              if (gathered.size() != all.size())
                fail(ErrorKind::argument, "all_gather must give {} bytes, but it gave {}", all.size(),
                     gathered.size());
              std::memcpy(all.data(), gathered.data(), all.size());
            });
          },
          [reduce = std::make_shared<nb::callable>(all_reduce)](std::span<float> values) {
            in_python([&] {
              (*reduce)(nb::steal(PyMemoryView_FromMemory(reinterpret_cast<char*>(values.data()),
                                                          Py_ssize_t(values.size_bytes()), PyBUF_WRITE)));
            });
          }};
}

Path path_named(const CallFrame& call, std::string_view name) {
  const auto named = [](Path path) { return std::pair{matmux::name_of(path), path}; };
  return pick<Path>(call, "path", name,
                    {named(Path::multimem), named(Path::peer), named(Path::nccl), named(Path::host)});
}

/// `like` is an array on the rank's device.
void construct(Ranks* ranks, nb::handle like, int rank, int size, const nb::callable& all_gather,
               const nb::callable& all_reduce, std::optional<std::string_view> path, double timeout,
               std::size_t buffer_bytes, bool narrow_products) {
  CallFrame call("Communicator", "device", like);
  if (!(std::abs(timeout) < 1e12))
    fail(ErrorKind::argument, "Communicator: the timeout must be from 1 ms to a year, but it is {} s",
         timeout);
  const CommunicatorOptions options{path ? std::optional(path_named(call, *path)) : std::nullopt,
                                    std::chrono::milliseconds(std::llround(timeout * 1e3)), buffer_bytes,
                                    narrow_products};
  const Engine engine = engine_of(rank, size, all_gather, all_reduce);
  call.run([&](const Context& context, Stream, Allocator*) {
    new (ranks) Ranks(Communicator(context, engine, options), call.first().device());
  });
}

nb::object sum_over_ranks(nb::handle x_object, Ranks& ranks, nb::handle out, nb::handle out_dtype,
                          nb::handle bias, nb::handle residual, Text activation, nb::handle out_scale,
                          Text pdl) {
  CallFrame call("all_reduce", "x", x_object);
  const View x = tokens_of(call);
  const Options epilogue = epilogue_from(call, x.cols, bias, residual, activation);
  const Scale factor = scale_from(call, "out_scale", out_scale);
  const Pdl level = pdl_from(call, pdl);
  Array& result = result_from(call, out, out_dtype, per_token(call, result_cols(x.cols, epilogue)), x.type);
  const View c = result.matrix();
  call.run([&](const Context&, Stream stream, Allocator*) {
    ranks.use(call, [&](Communicator& communicator) {
      all_reduce(c, x, communicator,
                 {epilogue.bias, epilogue.residual, epilogue.activation, factor, level, stream});
    });
  });
  return result.object();
}

}  // namespace

void bind_ranks(nb::module_& module) {
  nb::class_<Ranks>(module, "Communicator")
      .def("__init__", &construct, "like"_a, "rank"_a, "size"_a, "all_gather"_a, "all_reduce"_a,
           "path"_a.none(), "timeout"_a, "buffer_bytes"_a, "narrow_products"_a)
      .def_prop_ro("rank", [](const Ranks& ranks) { return ranks.communicator.rank(); })
      .def_prop_ro("size", [](const Ranks& ranks) { return ranks.communicator.size(); })
      .def_prop_ro("path", [](const Ranks& ranks) { return matmux::name_of(ranks.communicator.path()); })
      .def_prop_ro("passed_over", [](const Ranks& ranks) { return ranks.communicator.passed_over(); })
      .def(
          "check",
          [](Ranks& ranks) {
            const nb::gil_scoped_release unlocked;
            const std::lock_guard lock(ranks.mutex);
            ranks.communicator.check();
          },
          "Raises RuntimeError if, in a call that has run, a rank was missing or made another call.");
  module.def("all_reduce", &sum_over_ranks, "x"_a.none(), "communicator"_a, nb::kw_only(),
             "out"_a = nb::none(), "out_dtype"_a = nb::none(), "bias"_a = nb::none(),
             "residual"_a = nb::none(), "activation"_a = nb::none(), "out_scale"_a = nb::none(),
             "pdl"_a = nb::none());
}

}  // namespace matmux::python
