// What a parent and one worker share. Each field has one writer.
//
//   parent                                          worker
//   lends a slot, writes the request into it
//   tasks.push ---------------------------------->  copies the request out, loads, fills the slot
//   (the monitor) <-------------------------------  replies.push(kNeedsRoom), if the slot is short
//   grants.push --------------------------------->  goes on, and writes a manifest last
//   checks the manifest, cuts leases <------------  replies.push(kDone): the batch is published
//
// A worker answers its tasks in order. Until it has answered one, or is known to be dead, the slot
// is the worker's; so a death at any step leaves a slot to free, and never a torn batch.
// Handles cannot cross a ring, so they go by the channel, ahead of any task that needs them.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "ringloader/ipc/doorbell.hpp"
#include "ringloader/ipc/ring.hpp"
#include "ringloader/memory/range_set.hpp"
#include "ringloader/workers/protocol/messages.hpp"
#include "ringloader/workers/protocol/timing.hpp"

namespace ringloader::engine {

struct Task {
  std::uint64_t id;  ///< Counts this worker's tasks, from 1.
  Message message;
  std::uint64_t request_size;
  std::array<Extent, 2> slot;  ///< The second piece may be empty.
};

enum class Status : std::uint32_t {
  kDone,       ///< The payload is the batch.
  kFailed,     ///< The payload is the exception that the user's code threw.
  kExhausted,  ///< This worker's stream of samples has ended.
  kSkipped,    ///< The task was cancelled.
  kLeaving,    ///< The worker takes no more tasks, and exits.
  kNoRoom,     ///< The OS refused the memory for any answer.
  kNeedsRoom,  ///< Not an answer yet: the worker waits for a grant.
};

struct Reply {
  std::uint64_t task;
  Status status;
  std::int32_t os_error;  ///< With kNoRoom, if the worker could not map the slot.
  Extent manifest;        ///< With kNeedsRoom and kNoRoom, only the size that was needed.
  Timing timing;
  std::uint64_t holds_slot;  ///< With kNoRoom: the worker still refers to the slot's memory.
};

/// The subjects of the channel's messages. Every channel begins with the first five, in order.
enum MessageKind : std::uint64_t {
  kControlBlock,
  kWorkerBell,
  kParentBell,
  kMonitorBell,
  kHandleQueue,  ///< By which the descriptors in a batch go back.
  kSegment,      ///< A chunk or a front end's segment, with its id and size.
  kForget,       ///< That segment has been closed.
  kShrunk,       ///< Some of that chunk's pages have gone back to the OS.
  kStack,        ///< Write down where the user's code is, and ring the parent.
};

/// A worker has no more tasks than this, so no ring can overflow. The parent holds the rest back.
inline constexpr std::size_t kMaxLent = 64;

struct ControlBlock {
  ipc::Ring<Task, kMaxLent> tasks;
  ipc::Ring<Extent, 1> grants;  ///< An empty extent is a refusal.
  ipc::Ring<Reply, 2 * kMaxLent> replies;
  ipc::WaitFlag worker;
  ipc::WaitFlag parent;

  // Written by the parent.
  alignas(ipc::kCacheLine) std::atomic<std::uint64_t> cancelled_through{0};
  std::atomic<std::uint32_t> stop{0};
  std::atomic<std::uint64_t> epochs_ended{0};
  std::atomic<std::uint32_t> terminating{0};  ///< The next SIGTERM is the parent's own.
  std::atomic<std::uint32_t> backlog{0};      ///< Tasks are held back: call the monitor after each.

  // Written by the worker.
  alignas(ipc::kCacheLine) std::atomic<std::uint32_t> joined{0};
  std::atomic<std::uint64_t> started{0};       ///< The id of the last task that it began.
  std::atomic<std::uint32_t> files_closed{0};  ///< Nothing is left of its exit but freeing memory.
  std::atomic<std::uint64_t> stacks_written{0};
  std::array<std::atomic<char>, 4096> stack{};  ///< Ends at the first null.
};

}  // namespace ringloader::engine
