#pragma once

#include <atomic>
#include <cstdint>

#include "ringloader/ipc/handle.hpp"
#include "ringloader/ipc/ring.hpp"
#include "ringloader/ipc/wait.hpp"

namespace ringloader::ipc {

/// Wakes one waiter, in any process that holds the handle. A ring that nobody hears is kept for
/// the next wait, which consumes it.
class Doorbell {
 public:
  Doorbell();
  explicit Doorbell(Handle handle) : handle_(std::move(handle)) {}

  void ring() const;
  Waitable waitable() const { return {handle_.native(), Waitable::Kind::kDoorbell}; }
  const Handle& handle() const { return handle_; }

 private:
  Handle handle_;
};

/// A flag in shared memory that spares a producer the system call while its consumer is awake.
/// The consumer calls prepare_wait(), looks for work once more, and only then waits. The producer
/// publishes, then calls notify(). In any interleaving, one of the two sees the other.
class alignas(kCacheLine) WaitFlag {
 public:
  void prepare_wait() { asleep_.store(1); }  // SYNC: asleep
  void cancel_wait() { asleep_.store(0, std::memory_order_relaxed); }
  void notify(const Doorbell& bell) {
    if (asleep_.load() != 0 && asleep_.exchange(0) != 0) bell.ring();  // SYNC: asleep
  }

 private:
  std::atomic<std::uint32_t> asleep_{0};
};

}  // namespace ringloader::ipc
