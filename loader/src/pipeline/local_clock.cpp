#include "ringloader/pipeline/local_clock.hpp"

#include <algorithm>

namespace ringloader::engine {

void LocalClock::Counter::refresh(ipc::Deadline now) {
  if (now - read_at >= max_age) increase(now);
}

std::uint64_t LocalClock::Counter::increase(ipc::Deadline now) {
  read_at = now;
  const auto before = std::exchange(value, read());
  return nanoseconds_in(value - before);
}

// Each age is some hundred times what a reading takes.
LocalClock::LocalClock(std::shared_ptr<LoaderHistory> history, std::shared_ptr<DeviceQueue> queue,
                       bool loads_on_threads)
    : history_(std::move(history)),
      loop_(std::move(queue)),
      cpu_{loads_on_threads ? ipc::cpu_time : ipc::thread_cpu_time, std::chrono::microseconds(200)},
      queued_{ipc::run_queue_time, std::chrono::microseconds(4000)},
      is_first_(history_->batches() == 0) {}

void LocalClock::begin_batch() {
  restart();
  timing_.is_first = std::exchange(is_first_, false) ? 1U : 0U;
  queued_.refresh(last_lap_);
  cpu_.refresh(last_lap_);
}

// Returns the sampler's time.
std::uint64_t LocalClock::finish() {
  lap(timing_.fetch > 0 ? &Timing::collate : &Timing::fetch);
  const std::uint64_t work = timing_.work();
  const bool is_short = work < nanoseconds_in(cpu_.max_age);
  timing_.cpu = is_short ? work : std::min(work, cpu_.increase(last_lap_));
  if (work > timing_.cpu + kLeastExplained) {
    timing_.starved = std::min(work - timing_.cpu, queued_.increase(last_lap_));
  }
  return std::exchange(timing_.idle, 0);
}

}  // namespace ringloader::engine
