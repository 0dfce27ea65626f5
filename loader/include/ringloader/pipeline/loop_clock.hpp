#pragma once

#include <utility>

#include "ringloader/pipeline/device_queue.hpp"
#include "ringloader/pipeline/history.hpp"

namespace ringloader::engine {

/// Divides the time of the user's loop into waiting for batches and computing between them.
class LoopClock {
 public:
  /// With a queue, it also tells the part of the waiting in which the device still had work.
  explicit LoopClock(std::shared_ptr<DeviceQueue> queue = nullptr) : device_(std::move(queue)) {}

  /// The time between two epochs is neither.
  void begin_epoch() {
    computing_for_ = nullptr;
    is_first_ = true;
  }

  /// The step for an epoch's last batch ends here too, although no leave() follows.
  ipc::Deadline enter() {
    entered_ = ipc::Clock::now();
    if (auto* history = std::exchange(computing_for_, nullptr)) {
      history->record_step(entered_ - left_);
      device_.settle(*history);
    }
    device_.begin_wait();
    return entered_;
  }

  /// `history` must outlive the clock.
  void leave(LoaderHistory& history, ipc::Deadline now = ipc::Clock::now()) {
    left_ = now;
    history.record_wait(left_ - entered_, std::exchange(is_first_, false));
    computing_for_ = &history;
    device_.end_wait(left_ - entered_, history);
  }

 private:
  DeviceWatch device_;
  ipc::Deadline entered_;
  ipc::Deadline left_;
  LoaderHistory* computing_for_ = nullptr;
  bool is_first_ = true;
};

}  // namespace ringloader::engine
