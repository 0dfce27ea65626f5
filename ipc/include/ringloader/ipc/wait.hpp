#pragma once

#include <chrono>
#include <cstddef>
#include <span>

#include "ringloader/ipc/handle.hpp"

namespace ringloader::ipc {

using Clock = std::chrono::steady_clock;
using Deadline = Clock::time_point;
inline constexpr Deadline kNever = Deadline::max();

struct Waitable {
  enum class Kind {
    kDoorbell,
    kProcess,
    kHangUp,  ///< A pipe or socket whose other end has closed, or has written to it.
  };
  NativeHandle native;
  Kind kind;
};

struct Woken {
  enum class Cause { kReady, kDeadline, kInterrupt };
  Cause cause;
  std::size_t index = 0;  ///< With kReady, which member of the set.
};

/// Whether Ctrl-C may end a wait. Its handlers have run by the time the wait returns.
enum class Interruptible : bool { kNo, kYes };

/// Sleeps until a doorbell of the set rings or a process of it has ended. The set may be of any
/// size.
Woken wait_any(std::span<const Waitable> set, Deadline deadline = kNever,
               Interruptible interruptible = Interruptible::kNo);

inline Woken wait_one(Waitable one, Deadline deadline = kNever,
                      Interruptible interruptible = Interruptible::kNo) {
  return wait_any({&one, 1}, deadline, interruptible);
}

}  // namespace ringloader::ipc
