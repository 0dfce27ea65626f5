#pragma once

#include <optional>

#include "ringloader/pipeline/history.hpp"

namespace ringloader::engine {

/// Divides the time of the user's loop into waiting for batches and computing between them.
class LoopClock {
 public:
  /// The time between two epochs is neither.
  void begin_epoch() { left_.reset(); }
  void enter() { entered_ = ipc::Clock::now(); }
  void leave(LoaderHistory& history) {
    const auto now = ipc::Clock::now();
    history.record_loop(entered_ - left_.value_or(entered_), now - entered_);
    left_ = now;
  }

 private:
  ipc::Deadline entered_;
  std::optional<ipc::Deadline> left_;
};

}  // namespace ringloader::engine
