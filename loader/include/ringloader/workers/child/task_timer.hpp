#pragma once

#include <algorithm>
#include <utility>

#include "ringloader/ipc/clocks.hpp"
#include "ringloader/ipc/wait.hpp"
#include "ringloader/workers/protocol/messages.hpp"
#include "ringloader/workers/protocol/timing.hpp"

namespace ringloader::engine {

/// Measures a worker's tasks, one after another.
class TaskTimer {
 public:
  void begin(const Message& message) {
    timing_ = {};
    lap(&Timing::idle);
    last_step_ = last_lap_;
    coarse_ = ipc::coarse_time();
    if (std::holds_alternative<BeginEpoch>(message)) {
      is_first_ = true;
      queued_ = ipc::run_queue_time();
    }
    if (is_fetch(message)) timing_.is_first = std::exchange(is_first_, false) ? 1U : 0U;
  }

  /// Books the time since the last lap.
  void lap(std::uint64_t Timing::* stage) {
    const auto now = ipc::Clock::now();
    timing_.*stage += nanoseconds_in(now - std::exchange(last_lap_, now));
  }

  /// Call it after each sample. It reads the exact clock only when the coarse one has moved, so a
  /// sample's time may be too long by one step of that.
  void end_sample(std::uint32_t place) {
    const auto coarse = ipc::coarse_time();
    if (coarse == std::exchange(coarse_, coarse)) return;
    const auto now = ipc::Clock::now();
    const std::uint64_t time = nanoseconds_in(now - std::exchange(last_step_, now));
    if (time <= timing_.slowest_sample) return;
    timing_.slowest_sample = time;
    timing_.slowest_place = place;
  }

  const Timing& finish() {
    lap(&Timing::send);
    const auto cpu = ipc::cpu_time();
    timing_.cpu = nanoseconds_in(cpu - std::exchange(cpu_, cpu));
    if (timing_.work() > timing_.cpu + kLeastExplained) {
      const auto queued = ipc::run_queue_time();
      timing_.starved = std::min(timing_.work() - timing_.cpu,
                                 nanoseconds_in(queued - std::exchange(queued_, queued)));
    }
    return timing_;
  }

 private:
  // Less time off the processor than this is not worth asking the OS about.
  static constexpr std::uint64_t kLeastExplained = 500'000;

  Timing timing_;
  bool is_first_ = false;
  ipc::Deadline last_lap_ = ipc::Clock::now();
  ipc::Deadline last_step_;
  std::chrono::nanoseconds coarse_{};
  std::chrono::nanoseconds cpu_ = ipc::cpu_time();
  std::chrono::nanoseconds queued_{};
};

}  // namespace ringloader::engine
