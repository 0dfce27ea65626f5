#pragma once

#include <cstdint>
#include <optional>
#include <utility>

#include "ringloader/ipc/handle.hpp"

namespace ringloader::ipc {

class Process;

/// Three numbers, whose meaning the two ends agree on.
struct Message {
  std::uint64_t kind = 0;
  std::uint64_t id = 0;
  std::uint64_t size = 0;
};

/// Carries messages, and handles with them, from a parent to one child. A process forked later
/// holds no end of it, so a hang-up means that the other side is gone.
class HandleChannel {
 public:
  struct Received {
    Message message;
    Handle attached;  ///< Empty if none was sent, or if the receiver has no descriptor to spare.
  };

  /// The parent's channel, and the end from which the child makes its own.
  static std::pair<HandleChannel, Handle> open();

  explicit HandleChannel(Handle end);
  HandleChannel(HandleChannel&&) noexcept = default;
  HandleChannel& operator=(HandleChannel&&) = delete;
  ~HandleChannel();

  /// A message to a dead process is dropped.
  void send(const Process& receiver, const Message& message, const Handle& attached = {}) const;
  /// Blocks for the next message. Empty once the sender has died or closed its end.
  std::optional<Received> receive(const Process& sender) const;

  const Handle& handle() const { return end_; }

 private:
  Handle end_;
};

}  // namespace ringloader::ipc
