#pragma once

#include <algorithm>
#include <functional>

#include "ringloader/ipc/wait.hpp"

namespace ringloader::engine {

/// How the loop's thread waits.
struct Waiting {
  /// Runs something that blocks. Python releases the GIL for it.
  void (*block)(const std::function<void()>& work) = [](const auto& work) { work(); };
  /// Runs the program's signal handlers, which may throw. If null, signals end no wait.
  void (*check_signals)() = nullptr;

  /// Sleeps once, in `sleep(deadline, interruptible)`.
  template <typename Sleep>
  ipc::Woken::Cause once(ipc::Deadline deadline, Sleep sleep) const {
    using Cause = ipc::Woken::Cause;
    ipc::Deadline until = deadline;
    if (check_signals != nullptr) {
      check_signals();
      // A signal that comes just now, or to another thread, only sets a flag. So does Jupyter.
      until = std::min(deadline, ipc::Clock::now() + std::chrono::seconds(1));
    }
    auto cause = Cause::kReady;
    block([&] { cause = sleep(until, ipc::Interruptible{check_signals != nullptr}); });
    return cause == Cause::kDeadline && until < deadline ? Cause::kInterrupt : cause;
  }

  /// Sleeps on after signals. False if the deadline has passed.
  template <typename Sleep>
  bool until(ipc::Deadline deadline, Sleep sleep) const {
    for (;;) {
      const ipc::Woken::Cause cause = once(deadline, sleep);
      if (cause != ipc::Woken::Cause::kInterrupt) return cause == ipc::Woken::Cause::kReady;
    }
  }
};

}  // namespace ringloader::engine
