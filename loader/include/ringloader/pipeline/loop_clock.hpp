#pragma once

#include <utility>

#include "ringloader/pipeline/history.hpp"

namespace ringloader::engine {

/// Divides the time of the user's loop into waiting for batches and computing between them.
class LoopClock {
 public:
  /// The time between two epochs is neither.
  void begin_epoch() {
    computing_for_ = nullptr;
    is_first_ = true;
  }

  /// The step for an epoch's last batch ends here too, although no leave() follows.
  void enter() {
    entered_ = ipc::Clock::now();
    if (auto* history = std::exchange(computing_for_, nullptr)) {
      history->record_step(entered_ - left_);
    }
  }

  /// `history` must outlive the clock.
  void leave(LoaderHistory& history) {
    left_ = ipc::Clock::now();
    history.record_wait(left_ - entered_, std::exchange(is_first_, false));
    computing_for_ = &history;
  }

 private:
  ipc::Deadline entered_;
  ipc::Deadline left_;
  LoaderHistory* computing_for_ = nullptr;
  bool is_first_ = true;
};

}  // namespace ringloader::engine
