#include "ringloader/ipc/clocks.hpp"

#include <cstdint>

#include "win32.hpp"

namespace ringloader::ipc {
namespace {

std::chrono::nanoseconds read_times(decltype(&::GetProcessTimes) read, HANDLE of) {
  FILETIME created{};
  FILETIME exited{};
  FILETIME kernel{};
  FILETIME user{};
  read(of, &created, &exited, &kernel, &user);
  const auto ticks = [](FILETIME time) {
    return (std::int64_t{time.dwHighDateTime} << 32) + time.dwLowDateTime;
  };
  return std::chrono::nanoseconds(100 * (ticks(kernel) + ticks(user)));
}

}  // namespace

std::chrono::nanoseconds cpu_time() {
  return read_times(::GetProcessTimes, ::GetCurrentProcess());
}

std::chrono::nanoseconds thread_cpu_time() {
  return read_times(::GetThreadTimes, ::GetCurrentThread());
}

std::chrono::nanoseconds run_queue_time() {
  return {};
}

std::chrono::nanoseconds coarse_time() {
  return std::chrono::milliseconds(::GetTickCount64());
}

}  // namespace ringloader::ipc
