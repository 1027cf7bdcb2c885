// map and sink as __device__ lambdas, compiled by nvcc into the kernels themselves:
//
//   nvcc -std=c++20 --extended-lambda -gencode arch=compute_90a,code=sm_90a
//        -gencode arch=compute_100f,code=sm_100f
//
// A call compiles a short list of the Hopper and Blackwell kernels for one pair of types. What those cannot
// serve (other types and cards, block scales, swiglu) runs on the library's own kernels, and then passes
// through the reducer, which is compiled with the lambdas too and takes anything.
#pragma once

#include <cuda_runtime.h>

#include <array>

#include "matmux/device/simt/reduce.cuh"
#include "matmux/device/sm100/persistent.cuh"
#include "matmux/device/sm90/persistent.cuh"
#include "matmux/device/sm90/skinny.cuh"
#include "matmux/matmux.hpp"
#include "matmux/shortlist.hpp"

namespace matmux {
namespace detail {

/// Whether the target that is being compiled for has a family's instructions.
constexpr bool is_for_this_target([[maybe_unused]] Family family) {
#if !defined(__CUDA_ARCH__)
  return true;
#elif defined(__CUDA_ARCH_FEAT_SM100_ALL) || __CUDA_ARCH_FAMILY_SPECIFIC__ == 1000 || \
    __CUDA_ARCH_FAMILY_SPECIFIC__ == 1030
  return family == Family::sm100_persistent;
#elif defined(__CUDA_ARCH_FEAT_SM90_ALL)
  return family != Family::sm100_persistent;
#else
  return false;
#endif
}

/// Takes the place of a kernel for another target. Its bound of one thread tells the library so.
struct NoKernel {
  static constexpr int threads = 1;

  template <class Both>
  static MATMUX_DEVICE void run(const sm90::Params& /*params*/, const Both& /*lambdas*/) {}
};

template <DType kIn, DType kOut, bool kHasSink>
struct ShortlistOf {
  static constexpr auto entries = shortlist(kIn, kOut, kHasSink);
  static constexpr Mainloop loop{{kIn}, {kIn}};

  template <std::size_t kIndex>
  struct At {
    static constexpr Tiling tiling = entries.items[kIndex].config.tiling;
    static constexpr Store store = entries.items[kIndex].store;
    static constexpr Family family = entries.items[kIndex].config.family;
    using Known = std::conditional_t<entries.items[kIndex].is_linear, LinearSteps<kOut>, AnySteps>;
    using Hopper = Choose<family == Family::sm90_skinny, sm90::Skinny<tiling, loop, Known>,
                          sm90::Persistent<tiling, loop, store, Known>>;
    using Own =
        Choose<family == Family::sm100_persistent, sm100::Persistent<tiling, loop, store, Known>, Hopper>;
    using Kernel = Choose<is_for_this_target(family), Own, NoKernel>;
  };
};

template <class List, std::size_t kIndex, class Both>
__global__ __launch_bounds__(
    List::template At<kIndex>::Kernel::threads,
    List::template At<kIndex>::tiling
        .blocks_per_sm) void fused_product(const __grid_constant__ sm90::Params params,
                                           const __grid_constant__ Both lambdas) {
  List::template At<kIndex>::Kernel::run(params, lambdas);
}

template <class Sum, class Both>
__global__ __launch_bounds__(simt::kThreads) void fused_reducer(
    const __grid_constant__ simt::ReduceParams params, const __grid_constant__ Both lambdas) {
  simt::Reduce<Sum, AnySteps>::run(params, lambdas);
}

inline void* resolve_symbol(const void* symbol) {
  cudaFunction_t function = nullptr;
  if (cudaGetFuncBySymbol(&function, symbol) == cudaSuccess) return function;
  cudaGetLastError();  // the library reports this one
  return nullptr;
}

template <class List, class Both, DType kOut, std::size_t... kIndex>
const FusedKernels& fused_kernels(std::index_sequence<kIndex...>) {
  static const std::array<FusedKernel, sizeof...(kIndex)> products{
      FusedKernel{List::entries.items[kIndex].config, List::loop, List::entries.items[kIndex].store,
                  List::entries.items[kIndex].is_linear, kOut,
                  reinterpret_cast<const void*>(&fused_product<List, kIndex, Both>)}...};
  static const FusedKernels kernels{products, reinterpret_cast<const void*>(&fused_reducer<float, Both>),
                                    reinterpret_cast<const void*>(&fused_reducer<int, Both>), resolve_symbol};
  return kernels;
}

}  // namespace detail

/// matmul() with a map, a sink, or both in that order, as in hooks.hpp. `kIn` and `kOut` are the types to
/// compile the fused kernels for.
template <DType kIn = DType::e4m3, DType kOut = default_output(kIn, true), class First, class... Second>
requires detail::kIsForDevice<First>
void matmul(const View& c, const ConstView& a, const ConstView& b, const Context& context,
            const Options& options, const First& first, const Second&... second) {
  static_assert((detail::kIsForDevice<Second> && ...), "a __device__ map needs a __device__ sink");
  auto both = detail::gather(first, second...);
  using Both = decltype(both);
  using List = detail::ShortlistOf<kIn, kOut, Both::has_sink>;
  const detail::ErasedHooks hooks{
      Both::has_map, Both::has_sink, &both, nullptr,
      &detail::fused_kernels<List, Both, kOut>(std::make_index_sequence<List::entries.count>{})};
  detail::matmul(c, a, b, context, options, &hooks);
}

}  // namespace matmux
