#pragma once

#include <sys/socket.h>

#include <array>
#include <cstring>

#include "ringloader/ipc/handle.hpp"

namespace ringloader::ipc {

/// One message with room for one descriptor, as sendmsg and recvmsg want it.
struct Packet {
  template <typename Content>
  explicit Packet(Content& content) : body{&content, sizeof content} {
    header.msg_iov = &body;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  void attach(int fd) {
    cmsghdr* entry = CMSG_FIRSTHDR(&header);
    entry->cmsg_len = CMSG_LEN(sizeof fd);
    entry->cmsg_level = SOL_SOCKET;
    entry->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(entry), &fd, sizeof fd);
  }

  /// The descriptor that has been received, if any.
  Handle detach() {
    int fd = -1;
    if (const cmsghdr* entry = CMSG_FIRSTHDR(&header))
      std::memcpy(&fd, CMSG_DATA(entry), sizeof fd);
    return Handle(fd);
  }

  iovec body;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

}  // namespace ringloader::ipc
