// Terminals and schedulers signal a whole job. Its main process decides what that means.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

#include "ringloader/ipc/handle.hpp"

namespace ringloader::ipc {

/// Runs `start` with those signals held back from this thread, and so from a child that it starts.
void with_signals_held(const std::function<void()>& start);

/// Lets them through, in a worker. Ctrl-C does nothing there, while programs that the worker runs
/// still answer it. SIGTERM ends the worker only if `parent` does not handle that signal, or if
/// `terminating` is set. SIGHUP, SIGUSR1 and SIGUSR2 follow that rule unless they have a handler.
void take_worker_signals(ProcessId parent, const std::atomic<std::uint32_t>& terminating);

/// For a process that SIGTERM should end, and whose present handler only asks a thread to do that.
/// If the process is still there a second after the signal, `last_words` runs on another thread,
/// and the signal then takes its default effect, within some seconds even if that never returns.
/// Workers count such a process as one that does not handle SIGTERM. Call this with null when the
/// handler is replaced. Windows sends no such signal, so it does nothing there.
void enforce_termination(void (*last_words)());

}  // namespace ringloader::ipc
