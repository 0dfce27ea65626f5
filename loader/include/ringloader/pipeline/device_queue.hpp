// A loop that waits for a batch loses nothing while its device still works on the last step.
#pragma once

#include <memory>
#include <optional>

#include "ringloader/pipeline/history.hpp"

namespace ringloader::engine {

/// The work that the loop has given to its device. No call may wait for the device.
class DeviceQueue {
 public:
  using Duration = ipc::Clock::duration;

  virtual ~DeviceQueue() = default;

  /// Marks the end of the queue. False, and there is no mark, if the device has nothing to do.
  virtual bool mark_end() = 0;
  /// False if the device has yet to reach that mark. Otherwise it puts a second mark behind it.
  virtual bool mark_if_drained() = 0;
  /// The time between the two marks by the device's clock, in which it had nothing to do.
  virtual std::optional<Duration> idle_time() = 0;
};

/// Books the part of each wait in which the device was busy.
class DeviceWatch {
 public:
  using Duration = DeviceQueue::Duration;

  explicit DeviceWatch(std::shared_ptr<DeviceQueue> queue) : queue_(std::move(queue)) {}

  void begin_wait() { is_marked_ = queue_ && usual_wait_ >= kLeastWatched && queue_->mark_end(); }
  void end_wait(Duration time, LoaderHistory& history);
  /// Call it a step later, when the device has long passed the second mark.
  void settle(LoaderHistory& history);

 private:
  // Asking the device takes some microseconds, which would slow a loop of shorter waits down.
  static constexpr Duration kLeastWatched = std::chrono::microseconds(500);

  std::shared_ptr<DeviceQueue> queue_;
  Duration usual_wait_ = kLeastWatched;  // A running mean.
  bool is_marked_ = false;
  std::optional<Duration> unsettled_;  // A wait in the middle of which the device ran dry.
};

}  // namespace ringloader::engine
