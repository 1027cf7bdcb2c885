// The text that instantiates each kernel of an all-reduce.
#pragma once

#include <fmt/format.h>

#include "backend/cuda/source.hpp"

namespace matmux::comm {

inline constexpr std::string_view kRealSwitch = "comm::Switch<comm::MultimemInstructions>";

inline jit::Source source_of(std::string name, std::string_view header, std::string_view kernel,
                             const Device& device) {
  jit::Source source = jit::instantiate(std::move(name), header, kernel, {}, cuda::dialect(device));
  source.flags.emplace_back("--device-as-default-execution-space");  // for generic lambdas
  return source;
}

/// With no `fabric`, the ranks load from their peers.
inline jit::Source all_reduce_source(const Device& device, DType terms, int ranks, int shots,
                                     std::string_view fabric = {}) {
  return source_of(
      fmt::format("all_reduce-{}_shot-{}-{}", shots, fabric.empty() ? "peer" : "multimem", name_of(terms)),
      "comm/all_reduce.cuh",
      fmt::format("comm::AllReduce<Element<DType::{}>, {}, {}, {}>", name_of(terms), ranks, shots,
                  fabric.empty() ? fmt::format("comm::Peers<{}>", ranks) : std::string(fabric)),
      device);
}

/// `side` is "Before" or "After".
inline jit::Source around_nccl_source(const Device& device, std::string_view side) {
  return source_of(fmt::format("{}Nccl", side), "comm/around_nccl.cuh", fmt::format("comm::{}Nccl", side),
                   device);
}

}  // namespace matmux::comm
