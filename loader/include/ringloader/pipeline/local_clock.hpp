#pragma once

#include "ringloader/pipeline/loop_clock.hpp"
#include "ringloader/workers/protocol/stage_timer.hpp"

namespace ringloader::engine {

/// Measures one epoch of a loader that has no workers, whose loop loads each batch itself. For each
/// batch call enter(), run the sampler, call begin_batch(), load it, and call leave().
class LocalClock : public StageTimer {
 public:
  /// Other threads compute for the model too, so their processor time counts only where the dataset
  /// `loads_on_threads`.
  LocalClock(std::shared_ptr<LoaderHistory> history, std::shared_ptr<DeviceQueue> queue,
             bool loads_on_threads);

  void enter() { last_lap_ = loop_.enter(); }
  void begin_batch();

  /// The time since the last lap is collating, or fetching if there has been none. `request()` is
  /// called only for a batch that is among the slowest.
  template <typename MakeRequest>
  void leave(const MakeRequest& request) {
    const std::uint64_t sampling = finish();
    history_->record_local(timing_, sampling,
                           history_->is_among_slowest(timing_) ? request() : Request());
    loop_.leave(*history_, last_lap_);
  }

 private:
  // One of the OS's counters. It is read as a batch begins only if the last reading is `max_age`
  // old, so cheap batches share one, and a batch may be charged with that much of the step.
  struct Counter {
    std::chrono::nanoseconds (*read)();
    std::chrono::microseconds max_age;
    ipc::Deadline read_at{};
    std::chrono::nanoseconds value{};

    void refresh(ipc::Deadline now);
    std::uint64_t increase(ipc::Deadline now);
  };

  std::uint64_t finish();

  std::shared_ptr<LoaderHistory> history_;
  LoopClock loop_;
  Counter cpu_;
  Counter queued_;
  bool is_first_;
};

}  // namespace ringloader::engine
