#pragma once

#include <algorithm>
#include <utility>

#include "ringloader/ipc/clocks.hpp"
#include "ringloader/ipc/wait.hpp"
#include "ringloader/workers/protocol/messages.hpp"
#include "ringloader/workers/protocol/stage_timer.hpp"

namespace ringloader::engine {

/// Measures a worker's tasks, one after another.
class TaskTimer : public StageTimer {
 public:
  void begin(const Message& message) {
    restart();
    if (std::holds_alternative<Start>(message)) queued_ = ipc::run_queue_time();
    if (std::holds_alternative<BeginEpoch>(message)) is_first_ = true;
    if (is_fetch(message)) timing_.is_first = std::exchange(is_first_, false) ? 1U : 0U;
  }

  const Timing& finish() {
    lap(&Timing::send);
    // Asking takes a system call, so cheap batches share one, and count as all processor time.
    unasked_work_ += timing_.work();
    const bool asks = unasked_work_ >= kLeastExplained;
    if (asks) unasked_work_ = 0;
    const auto cpu =
        asks ? std::max(cpu_, ipc::cpu_time()) : cpu_ + std::chrono::nanoseconds(timing_.work());
    timing_.cpu = nanoseconds_in(cpu - std::exchange(cpu_, cpu));
    if (timing_.work() > timing_.cpu + kLeastExplained) {
      const auto queued = ipc::run_queue_time();
      timing_.starved = std::min(timing_.work() - timing_.cpu,
                                 nanoseconds_in(queued - std::exchange(queued_, queued)));
    }
    return timing_;
  }

 private:
  bool is_first_ = false;
  std::uint64_t unasked_work_ = 0;
  std::chrono::nanoseconds cpu_ = ipc::cpu_time();
  std::chrono::nanoseconds queued_{};
};

}  // namespace ringloader::engine
