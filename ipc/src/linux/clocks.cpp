#include "ringloader/ipc/clocks.hpp"

#include <cstdint>
#include <ctime>
#include <fstream>

namespace ringloader::ipc {
namespace {

std::chrono::nanoseconds read_clock(clockid_t clock) {
  timespec time{};
  ::clock_gettime(clock, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace

std::chrono::nanoseconds cpu_time() {
  return read_clock(CLOCK_PROCESS_CPUTIME_ID);
}

std::chrono::nanoseconds thread_cpu_time() {
  return read_clock(CLOCK_THREAD_CPUTIME_ID);
}

std::chrono::nanoseconds run_queue_time() {
  std::int64_t running = 0;
  std::int64_t queued = 0;
  std::ifstream("/proc/thread-self/schedstat") >> running >> queued;
  return std::chrono::nanoseconds(queued);
}

std::chrono::nanoseconds coarse_time() {
  return read_clock(CLOCK_MONOTONIC_COARSE);
}

}  // namespace ringloader::ipc
