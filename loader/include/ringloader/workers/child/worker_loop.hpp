#pragma once

#include <functional>
#include <optional>
#include <string>

#include "ringloader/ipc/handle_channel.hpp"
#include "ringloader/ipc/process.hpp"
#include "ringloader/workers/child/slot.hpp"
#include "ringloader/workers/child/task_timer.hpp"

namespace ringloader::engine {

/// The worker's half of protocol.hpp. A front end calls next() and publish() in turn.
class WorkerLoop {
 public:
  struct Job {
    Message message;
    Payload request;
  };

  /// Says where the user's code is. It is called on a thread of its own, and may block.
  using StackReader = std::function<std::string()>;

  /// Makes this process a worker for the rest of its life. From now on it ends when its parent
  /// does, whatever its main thread is doing.
  static WorkerLoop& join(ipc::ProcessId parent, ipc::Handle channel, StackReader read_stack = {});

  /// Sleeps until there is a task, and trims the heap if that takes long after an epoch. Empty when
  /// the worker is to exit.
  std::optional<Job> next();
  /// Whether nobody wants the current batch any more. Cheap enough to ask for each sample.
  bool cancelled() const;
  /// Answers the current task. Unless it is skipped, that sends what the slot has packed.
  void publish(Status status);
  /// After kLeaving: sleeps until the parent has no more use for this process.
  void await_stop();
  /// The last step before an exit that runs no more code. It closes the process's files and says
  /// so, as the OS would close them only after the slow work of freeing its memory.
  void close_files();

  Slot& slot() { return slot_; }
  TaskTimer& timer() { return timer_; }
  ipc::Segment take_segment(std::uint64_t id) { return mailbox_.take(id); }

 private:
  WorkerLoop(ipc::ProcessId parent, ipc::Handle channel, StackReader read_stack);

  ipc::HandleChannel::Received receive() const;
  ipc::Handle receive_handle() const;
  [[noreturn]] void receive_messages();
  void write_stack();
  template <typename Ready>
  bool sleep_until(Ready ready, ipc::Deadline deadline = ipc::kNever);
  void await_task();
  Extent ask_for_room(std::uint64_t size);
  void reply(Reply reply);

  ipc::HandleChannel channel_;
  ipc::Process parent_;
  ipc::Mapping control_memory_;
  ControlBlock& control_;
  ipc::Doorbell bell_;
  ipc::Doorbell parent_bell_;
  ipc::Doorbell monitor_bell_;
  StackReader read_stack_;
  Mailbox mailbox_;
  Slot slot_;
  Task task_{};
  std::uint64_t epochs_ended_ = 0;
  ipc::Deadline trim_at_ = ipc::kNever;
  TaskTimer timer_;
};

}  // namespace ringloader::engine
