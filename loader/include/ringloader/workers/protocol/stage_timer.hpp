#pragma once

#include <utility>

#include "ringloader/ipc/clocks.hpp"
#include "ringloader/ipc/wait.hpp"
#include "ringloader/workers/protocol/timing.hpp"

namespace ringloader::engine {

/// Times the stages and the samples of one batch after another, in whichever process loads them.
class StageTimer {
 public:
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

 protected:
  // Less time off the processor than this is not worth asking the OS about.
  static constexpr std::uint64_t kLeastExplained = 500'000;

  /// Begins a batch. The time since the last lap is its `idle`.
  void restart() {
    timing_ = {};
    lap(&Timing::idle);
    last_step_ = last_lap_;
    coarse_ = ipc::coarse_time();
  }

  Timing timing_;
  ipc::Deadline last_lap_ = ipc::Clock::now();

 private:
  ipc::Deadline last_step_;
  std::chrono::nanoseconds coarse_{};
};

}  // namespace ringloader::engine
