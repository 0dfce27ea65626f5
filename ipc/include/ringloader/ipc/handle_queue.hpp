#pragma once

#include <cstdint>
#include <optional>
#include <utility>

#include "ringloader/ipc/handle.hpp"

namespace ringloader::ipc {

/// One end of a queue of handles that the kernel holds. What has been pushed outlives its sender,
/// and is closed with the reading end. No call blocks. On Windows every queue is always full.
class HandleQueue {
 public:
  struct Entry {
    std::uint64_t label;
    Handle handle;  ///< Empty if this process has no descriptor to spare.
  };

  /// The reading end and the writing end. Both are empty if the OS refuses.
  static std::pair<HandleQueue, HandleQueue> open();

  HandleQueue() = default;
  explicit HandleQueue(Handle end) : end_(std::move(end)) {}

  /// Sends a copy of the handle. False if there is no room for it.
  bool push(std::uint64_t label, NativeHandle handle) const;
  std::optional<Entry> pop() const;

  const Handle& handle() const { return end_; }

 private:
  Handle end_;
};

}  // namespace ringloader::ipc
