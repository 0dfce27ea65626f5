#include "ringloader/ipc/handle_queue.hpp"

#include "packet.hpp"
#include "posix.hpp"

namespace ringloader::ipc {

std::pair<HandleQueue, HandleQueue> HandleQueue::open() {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) return {};
  return {HandleQueue(Handle(ends[0])), HandleQueue(Handle(ends[1]))};
}

bool HandleQueue::push(std::uint64_t label, NativeHandle handle) const {
  Packet packet(label);
  packet.attach(static_cast<int>(handle));
  return ::sendmsg(fd_of(end_), &packet.header, MSG_NOSIGNAL | MSG_DONTWAIT) > 0;
}

std::optional<HandleQueue::Entry> HandleQueue::pop() const {
  std::uint64_t label = 0;
  Packet packet(label);
  if (::recvmsg(fd_of(end_), &packet.header, MSG_CMSG_CLOEXEC | MSG_DONTWAIT) <= 0) {
    return std::nullopt;
  }
  return Entry{label, packet.detach()};
}

}  // namespace ringloader::ipc
