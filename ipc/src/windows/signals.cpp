#include "ringloader/ipc/signals.hpp"

#include "win32.hpp"

namespace ringloader::ipc {
namespace {

BOOL WINAPI swallow_ctrl_c(DWORD type) {
  return type == CTRL_C_EVENT ? TRUE : FALSE;
}

}  // namespace

// Windows could only drop Ctrl-C for the whole process, which would lose the user's key press.
void with_signals_held(const std::function<void()>& start) {
  start();
}

void take_worker_signals(ProcessId /*parent*/, const std::atomic<std::uint32_t>& /*terminating*/) {
  ::SetConsoleCtrlHandler(swallow_ctrl_c, TRUE);
}

void enforce_termination(void (* /*last_words*/)()) {}

}  // namespace ringloader::ipc
