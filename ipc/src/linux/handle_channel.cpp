#include "ringloader/ipc/handle_channel.hpp"

#include <sys/socket.h>

#include <array>

#include "packet.hpp"
#include "posix.hpp"
#include "ringloader/ipc/process.hpp"

namespace ringloader::ipc {

std::pair<HandleChannel, Handle> HandleChannel::open() {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw_os_error("open two descriptors for a worker's socket");
  }
  return {HandleChannel(Handle(ends[0])), Handle(ends[1])};
}

HandleChannel::HandleChannel(Handle end) : end_(std::move(end)) {
  close_in_forks(fd_of(end_));
}

HandleChannel::~HandleChannel() {
  if (end_) close_unforked(std::move(end_));
}

void HandleChannel::send(const Process& /*receiver*/, const Message& message,
                         const Handle& attached) const {
  Message copy = message;
  Packet packet(copy);
  if (attached) {
    packet.attach(fd_of(attached));
  } else {
    packet.header.msg_controllen = 0;
  }
  // Never blocking: a stopped worker reads nothing, and must not hold up its parent.
  const auto sent = ::sendmsg(fd_of(end_), &packet.header, MSG_NOSIGNAL | MSG_DONTWAIT);
  if (sent < 0 && errno != EPIPE && errno != ECONNRESET) {
    throw_os_error("send a descriptor to a worker");
  }
}

std::optional<HandleChannel::Received> HandleChannel::receive(const Process& sender) const {
  // Without a pidfd both members are this socket, and an empty read tells of the sender's death.
  const std::array set{Waitable{end_.native(), Waitable::Kind::kHangUp}, sender.waitable()};
  if (wait_any(set).index == 1) return std::nullopt;

  Received post;
  Packet packet(post.message);
  if (uninterrupted([&] { return ::recvmsg(fd_of(end_), &packet.header, MSG_CMSG_CLOEXEC); }) <=
      0) {
    return std::nullopt;
  }
  post.attached = packet.detach();
  return post;
}

}  // namespace ringloader::ipc
