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

/// Whether the target that is being compiled for has an architecture's own instructions.
constexpr bool is_for_this_target([[maybe_unused]] int architecture) {
#if !defined(__CUDA_ARCH__)
  return true;
#elif defined(__CUDA_ARCH_FEAT_SM100_ALL) || __CUDA_ARCH_FAMILY_SPECIFIC__ == 1000 || \
    __CUDA_ARCH_FAMILY_SPECIFIC__ == 1030
  return architecture == 100;
#elif defined(__CUDA_ARCH_FEAT_SM90_ALL)
  return architecture == 90;
#else
  return false;
#endif
}

/// Takes the place of a kernel for another target. Its bound of one thread tells the library so.
struct NoKernel {
  static constexpr int threads = 1;

  template <class Both>
  static MATMUX_DEVICE void run(const sm90_sm100::Params& /*params*/, const Both& /*lambdas*/) {}
};

template <DType kIn, DType kOut, bool kHasSink>
struct ShortlistOf {
  static constexpr auto entries = shortlist(kIn, kOut, kHasSink);
  static constexpr Mainloop loop{{kIn}, {kIn}};

  template <std::size_t kIndex>
  struct At {
    static constexpr Shortlist::Item item = entries.items[kIndex];
    static constexpr Tiling tiling = item.config.tiling;
    static constexpr KernelSpec spec{
        tiling, loop, item.store, {kOut}, item.is_linear ? Specialization::linear : Specialization::none};
    using Own = FusedFamily<item.config.family>;
    using Kernel =
        conditional_t<is_for_this_target(Own::architecture), typename Own::template Kernel<spec>, NoKernel>;
  };
};

template <class List, std::size_t kIndex, class Both>
__global__ __launch_bounds__(
    List::template At<kIndex>::Kernel::threads,
    List::template At<kIndex>::tiling
        .blocks_per_sm) void fused_product(const __grid_constant__ sm90_sm100::Params params,
                                           const __grid_constant__ Both lambdas) {
  List::template At<kIndex>::Kernel::run(params, lambdas);
}

template <class Sum, class Both>
__global__ __launch_bounds__(simt::kThreads) void fused_reducer(
    const __grid_constant__ simt::ReduceParams params, const __grid_constant__ Both lambdas) {
  simt::Reduce<Sum, DynamicOps>::run(params, lambdas);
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
