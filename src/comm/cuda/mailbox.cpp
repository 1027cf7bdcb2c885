#include "comm/cuda/mailbox.hpp"

#include <fmt/ranges.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "support/fail.hpp"

namespace matmux::comm {
namespace {

[[noreturn]] void fail_to(std::string_view action) {
  fail(ErrorKind::device, "a Unix socket could not {}: {}", action, std::strerror(errno));
}

/// In the abstract namespace, which leaves no file behind.
sockaddr_un socket_address(const Mailbox::Address& address) {
  sockaddr_un named{.sun_family = AF_UNIX, .sun_path = {}};
  fmt::format_to(named.sun_path + 1, "matmux-{:08x}", fmt::join(address.name, ""));
  return named;
}

/// A datagram with room for one file descriptor. Its header points to its own members, so it must not be
/// moved.
struct Envelope {
  struct {
    decltype(Mailbox::Address::password) password;
    int sender;
  } body{};
  iovec contents{&body, sizeof body};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))]{};
  msghdr message{};

  Envelope() {
    message.msg_iov = &contents;
    message.msg_iovlen = 1;
    message.msg_control = control;
    message.msg_controllen = CMSG_LEN(sizeof(int));
  }
};

}  // namespace

Mailbox::Mailbox() : socket_(::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)) {
  if (socket_.get() < 0 || ::getentropy(&address_, sizeof address_) != 0) fail_to("be made");
  const sockaddr_un own = socket_address(address_);
  if (::bind(socket_.get(), reinterpret_cast<const sockaddr*>(&own), sizeof own) != 0) fail_to("be named");
}

void Mailbox::send(int receiver, const Address& to, const Letter& letter) const {
  sockaddr_un destination = socket_address(to);
  Envelope envelope;
  envelope.body = {to.password, letter.sender};
  envelope.message.msg_name = &destination;
  envelope.message.msg_namelen = sizeof destination;
  cmsghdr* rights = CMSG_FIRSTHDR(&envelope.message);
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(rights), &letter.descriptor, sizeof(int));
  if (::sendmsg(socket_.get(), &envelope.message, 0) >= 0) return;
  if (errno == ECONNREFUSED)
    fail(ErrorKind::device, "rank {} is out of reach, on another machine or in another network namespace",
         receiver);
  fail_to("send a handle");
}

Mailbox::Letter Mailbox::receive() const {
  for (;;) {
    Envelope envelope;
    if (::recvmsg(socket_.get(), &envelope.message, MSG_CMSG_CLOEXEC) < 0) fail_to("receive a handle");
    const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.message);
    if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS) continue;
    Letter letter{envelope.body.sender, -1};
    std::memcpy(&letter.descriptor, CMSG_DATA(rights), sizeof(int));
    if (envelope.body.password == address_.password) return letter;
    ::close(letter.descriptor);
  }
}

}  // namespace matmux::comm
