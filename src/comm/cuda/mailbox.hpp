// The driver shares memory between processes as file descriptors, which only a Unix socket can carry without
// the right to trace the other process.
#pragma once

#include <array>
#include <cstdint>

#include "support/file.hpp"

namespace matmux::comm {

/// No function here blocks. The caller puts a rank barrier between sending and receiving.
class Mailbox {
 public:
  /// Anyone on the machine can list the name, but only the ranks are told the password.
  struct Address {
    std::array<std::uint32_t, 4> name, password;
  };

  struct Letter {
    int sender;
    int descriptor;  ///< the receiver's to close
  };

  Mailbox();

  [[nodiscard]] const Address& address() const { return address_; }

  void send(int receiver, const Address& to, const Letter& letter) const;

  /// Throws if no message has arrived.
  [[nodiscard]] Letter receive() const;

 private:
  Descriptor socket_;
  Address address_{};
};

}  // namespace matmux::comm
