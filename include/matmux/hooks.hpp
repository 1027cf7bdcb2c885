// map and sink as lambdas. Plain lambdas run on the CPU; for a GPU, see fused.cuh.
#pragma once

#include <span>
#include <utility>

#include "matmux/context.hpp"
#include "matmux/device/common/hooks.hpp"

namespace matmux {

template <class Function>
struct Map {
  Function function;
};

template <class Function>
struct Sink {
  Function function;
};

/// `function(Index, v)` returns a new value for the element at that place. `v` is a Vec<1>, which is a float.
template <class Function>
Map<Function> map(Function function) {
  return {std::move(function)};
}

/// `function(Index, v)` stores the results itself, and c is not written. `v` is a Vec<4> or a Vec<1>.
template <class Function>
Sink<Function> sink(Function function) {
  return {std::move(function)};
}

namespace detail {

struct Absent {};

/// Lambdas in the form that kernels take.
template <class MapFunction, class SinkFunction>
struct Lambdas {
  static constexpr bool has_map = !std::is_same_v<MapFunction, Absent>;
  static constexpr bool has_sink = !std::is_same_v<SinkFunction, Absent>;

  MapFunction map_function;
  SinkFunction sink_function;

#ifdef __CUDACC__
  __device__ float map(Index at, float v) const { return map_function(at, Vec<1>{{v}}); }

  template <int kSize>
  __device__ void sink(Index at, const Vec<kSize>& v) const {
    sink_function(at, v);
  }
#endif
};

template <class M>
Lambdas<M, Absent> gather(const Map<M>& m) {
  return {m.function, {}};
}

template <class S>
Lambdas<Absent, S> gather(const Sink<S>& s) {
  return {{}, s.function};
}

template <class M, class S>
Lambdas<M, S> gather(const Map<M>& m, const Sink<S>& s) {
  return {m.function, s.function};
}

/// A kernel that the caller's compiler made around the lambdas.
struct FusedKernel {
  Config config;
  Mainloop loop;
  Store store;
  bool is_linear;  ///< it takes only EpilogueOps::are_linear(), and only this output type unless there is a
                   ///< sink
  DType out;
  const void* symbol;

  /// Whether it was compiled for these steps. Where a linear kernel serves, the slower ones do not.
  [[nodiscard]] bool takes(const Problem& problem) const {
    return is_linear == (problem.ops.are_linear() && (problem.hooks.has_sink || problem.ops.out == out));
  }
};

struct FusedKernels {
  std::span<const FusedKernel> products;
  const void* float_reducer;
  const void* integer_reducer;
  /// The CUfunction of a symbol in the current context, or null if there is no code for this GPU.
  void* (*resolve)(const void* symbol);
};

/// Lambdas, with their types erased.
struct ErasedHooks {
  bool has_map;
  bool has_sink;
  const void* lambdas;
  /// For the CPU: runs them on `count` neighbours, and leaves the map's results in `values`.
  void (*run_on_host)(const void* lambdas, Index first, float* values, int count) = nullptr;
  const FusedKernels* kernels = nullptr;
};

template <class Both>
void run_on_host(const void* erased, Index first, float* values, int count) {
  const Both& both = *static_cast<const Both*>(erased);
  if constexpr (Both::has_map) {
    for (int i = 0; i < count; ++i)
      values[i] = both.map_function(Index{first.row, first.col + i}, Vec<1>{{values[i]}});
  }
  if constexpr (Both::has_sink) {
    for (int i = 0; i < count;) {
      const Index at{first.row, first.col + i};
      if (at.col % 4 == 0 && i + 4 <= count) {
        both.sink_function(at, Vec<4>{{values[i], values[i + 1], values[i + 2], values[i + 3]}});
        i += 4;
      } else {
        both.sink_function(at, Vec<1>{{values[i++]}});
      }
    }
  }
}

#ifdef __CUDACC_EXTENDED_LAMBDA__
template <class Hook>
constexpr bool kIsForDevice = __nv_is_extended_device_lambda_closure_type(decltype(Hook::function));
#else
template <class Hook>
constexpr bool kIsForDevice = false;
#endif

}  // namespace detail

/// matmul() with a map, a sink, or both in that order. They are called from many threads at once, after the
/// whole K sum and the built-in steps, and exactly once for each element of c.
template <class First, class... Second>
  requires(!detail::kIsForDevice<First>)
void matmul(const View& c, const ConstView& a, const ConstView& b, const Context& context,
            const Options& options, const First& first, const Second&... second) {
  const auto both = detail::gather(first, second...);
  using Both = decltype(both);
  const detail::ErasedHooks hooks{Both::has_map, Both::has_sink, &both, detail::run_on_host<Both>};
  detail::matmul(c, a, b, context, options, &hooks);
}

}  // namespace matmux
