#include "ringloader/ipc/wait.hpp"

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <vector>

#include "posix.hpp"

namespace ringloader::ipc {
namespace {

int poll_until(std::vector<pollfd>& fds, Deadline deadline) {
  if (deadline == kNever) return ::ppoll(fds.data(), fds.size(), nullptr, nullptr);
  const auto now = Clock::now();
  const auto left = std::chrono::nanoseconds(std::max(deadline, now) - now);
  const auto seconds = std::chrono::floor<std::chrono::seconds>(left);
  const timespec timeout{seconds.count(), (left - seconds).count()};
  return ::ppoll(fds.data(), fds.size(), &timeout, nullptr);
}

}  // namespace

Woken wait_any(std::span<const Waitable> set, Deadline deadline, Interruptible interruptible) {
  std::vector<pollfd> fds;
  fds.reserve(set.size());
  // A hang-up makes a socket readable. gVisor never wakes a poll for POLLRDHUP alone.
  for (const Waitable& member : set) fds.push_back({static_cast<int>(member.native), POLLIN, 0});
  while (poll_until(fds, deadline) < 0) {
    if (errno != EINTR) throw_os_error("wait for another process");
    if (interruptible == Interruptible::kYes) return {Woken::Cause::kInterrupt};
  }
  for (std::size_t index = 0; index < set.size(); ++index) {
    if (fds[index].revents == 0) continue;
    if (set[index].kind == Waitable::Kind::kDoorbell) {
      eventfd_t rings = 0;
      ::eventfd_read(fds[index].fd, &rings);
    }
    return {Woken::Cause::kReady, index};
  }
  return {Woken::Cause::kDeadline};
}

}  // namespace ringloader::ipc
