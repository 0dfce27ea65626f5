#include "ringloader/ipc/clocks.hpp"

#include <cstdint>

#include "win32.hpp"

namespace ringloader::ipc {

std::chrono::nanoseconds cpu_time() {
  FILETIME created{};
  FILETIME exited{};
  FILETIME kernel{};
  FILETIME user{};
  ::GetProcessTimes(::GetCurrentProcess(), &created, &exited, &kernel, &user);
  const auto ticks = [](FILETIME time) {
    return (std::int64_t{time.dwHighDateTime} << 32) + time.dwLowDateTime;
  };
  return std::chrono::nanoseconds(100 * (ticks(kernel) + ticks(user)));
}

std::chrono::nanoseconds run_queue_time() {
  return {};
}

std::chrono::nanoseconds coarse_time() {
  return std::chrono::milliseconds(::GetTickCount64());
}

}  // namespace ringloader::ipc
