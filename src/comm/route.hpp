// The interface that each path implements for a Communicator. A Route sums one piece at a time;
// collectives.cpp cuts calls into pieces.
#pragma once

#include "backend/backend.hpp"
#include "comm/team.hpp"
#include "matmux/device/comm/params.hpp"

namespace matmux::comm {

/// Pieces are sized as if their rows were padded to this many elements, the most that one vector access
/// takes.
constexpr int kLongestRun = kRunBytes / 2;

/// One piece of a validated call.
struct Reduction {
  std::string_view operation;
  EpilogueParams epilogue;
  ConstView x;  ///< all of this rank's terms, or only their type if a product has left the piece's in place
  u32 signature;
  Pdl pdl;
  Stream stream;
  Piece piece{};
  int slot = 0;                 ///< which of the two buffers the product wrote
  bool beside_product = false;  ///< the next piece's product runs meanwhile

  [[nodiscard]] int halves() const { return is_gated(epilogue.ops.activation) ? 2 : 1; }
};

class Route {
 public:
  virtual ~Route() = default;

  /// Where a product must leave the piece's terms.
  [[nodiscard]] virtual View place_for(const Reduction& reduction) = 0;

  virtual void reduce(const Reduction& reduction) = 0;

  /// What went wrong in a call that has run; empty if nothing has.
  [[nodiscard]] virtual std::string failure() const = 0;

  [[nodiscard]] virtual bool takes_narrow_products() const { return false; }

  /// The multiprocessors that a reduction takes beside a product; zero if the two cannot overlap.
  [[nodiscard]] virtual int units_beside_product() const { return 0; }
};

struct Setting {
  const Team& team;
  Backend& backend;
  const CommunicatorOptions& options;
};

// All ranks open a route together. Where it does not work for all, all throw Declined.
std::unique_ptr<Route> open_direct(const Setting& setting, Path multimem_or_peer);
std::unique_ptr<Route> open_nccl(const Setting& setting);
std::unique_ptr<Route> open_host(const Engine& engine);

Engine nccl_engine(Backend& backend, ncclComm* nccl);

inline std::string describe(const Fault& fault, std::chrono::milliseconds timeout) {
  if (fault.cause == Cause::none) return "";
  if (fault.cause == Cause::nccl)
    return "NCCL refused a call, or lost a connection; NCCL_DEBUG=WARN makes it say why";
  const auto name = [](u8 rank, const char* unknown) {
    return rank == Fault::kUnknown ? unknown : fmt::format("rank {}", rank);
  };
  const std::string culprit = name(fault.culprit, "another rank");
  const std::string witness = name(fault.witness, "this rank");
  if (fault.cause == Cause::missing)
    return fmt::format("{} waited {} ms for {}, which did not come", witness, timeout.count(), culprit);
  return fmt::format("{} and {} made calls that differ in size, type or steps", witness, culprit);
}

}  // namespace matmux::comm
