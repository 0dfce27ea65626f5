#include "ringloader/pipeline/device_queue.hpp"

#include <utility>

namespace ringloader::engine {

void DeviceWatch::end_wait(Duration time, LoaderHistory& history) {
  usual_wait_ += (time - usual_wait_) / 8;
  unsettled_.reset();
  if (!std::exchange(is_marked_, false)) return;
  if (queue_->mark_if_drained()) {
    unsettled_ = time;
  } else {
    history.record_device_busy(time);
  }
}

void DeviceWatch::settle(LoaderHistory& history) {
  if (const auto wait = std::exchange(unsettled_, std::nullopt)) {
    history.record_device_busy(*wait - queue_->idle_time().value_or(*wait));
  }
}

}  // namespace ringloader::engine
