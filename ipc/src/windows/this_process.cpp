#include "ringloader/ipc/this_process.hpp"

#include "win32.hpp"

namespace ringloader::ipc {
namespace {

BOOL WINAPI swallow_ctrl_c(DWORD type) {
  return type == CTRL_C_EVENT ? TRUE : FALSE;
}

}  // namespace

// The Windows heap has no such setting, and torch allocates from mimalloc there.
void reuse_heap() {}

void trim_heap() {}

void prefault(std::span<std::byte> /*memory*/) {}

// Windows could only drop Ctrl-C for the whole process, which would lose the user's key press.
bool hold_interrupts(bool /*hold*/) {
  return false;
}

void take_worker_signals() {
  ::SetConsoleCtrlHandler(swallow_ctrl_c, TRUE);
}

std::thread start_thread(const char* /*name*/, std::function<void()> body) {
  return std::thread(std::move(body));
}

}  // namespace ringloader::ipc
