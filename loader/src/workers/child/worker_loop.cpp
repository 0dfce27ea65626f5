#include "ringloader/workers/child/worker_loop.hpp"

#include <cstdlib>
#include <system_error>

#include "ringloader/ipc/open_files.hpp"
#include "ringloader/ipc/signals.hpp"
#include "ringloader/ipc/this_process.hpp"
#include "ringloader/memory/idle_time.hpp"

namespace ringloader::engine {

WorkerLoop& WorkerLoop::join(ipc::ProcessId parent, ipc::Handle channel, StackReader read_stack) {
  ipc::reuse_heap();
  // Never destroyed: its thread runs until the process ends.
  auto* loop = new WorkerLoop(parent, std::move(channel), std::move(read_stack));
  ipc::take_worker_signals(parent, loop->control_.terminating);
  ipc::start_thread("ringloader-mail", [loop] { loop->receive_messages(); }).detach();
  loop->control_.joined.store(1);
  return *loop;
}

WorkerLoop::WorkerLoop(ipc::ProcessId parent, ipc::Handle channel, StackReader read_stack)
    : channel_(std::move(channel)),
      parent_(parent, channel_),
      control_memory_(ipc::Segment(receive_handle(), sizeof(ControlBlock))),
      control_(*reinterpret_cast<ControlBlock*>(control_memory_.data())),
      bell_(receive_handle()),
      parent_bell_(receive_handle()),
      monitor_bell_(receive_handle()),
      read_stack_(std::move(read_stack)),
      slot_(
          mailbox_, [this](std::uint64_t size) { return ask_for_room(size); },
          ipc::HandleQueue(receive().attached)) {}

ipc::HandleChannel::Received WorkerLoop::receive() const {
  auto post = channel_.receive(parent_);
  if (!post) std::_Exit(EXIT_FAILURE);  // The parent is dead, and no user code may delay the end.
  return std::move(*post);
}

ipc::Handle WorkerLoop::receive_handle() const {
  ipc::Handle handle = receive().attached;
  if (!handle) {
    throw std::system_error(std::make_error_code(std::errc::too_many_files_open),
                            "a ringloader worker could not receive its descriptors");
  }
  return handle;
}

void WorkerLoop::receive_messages() {
  for (;;) {
    auto [message, attached] = receive();
    if (message.kind == kSegment) {
      mailbox_.deliver(message.id, {std::move(attached), message.size});
    } else if (message.kind == kForget) {
      mailbox_.forget(message.id);
    } else if (message.kind == kShrunk) {
      mailbox_.mark_shrunk(message.id);
    } else {
      ipc::start_thread("ringloader-peek", [this] { write_stack(); }).detach();
    }
  }
}

void WorkerLoop::write_stack() {
  std::string text = read_stack_ ? read_stack_() : "";
  if (text.size() >= control_.stack.size()) text.erase(0, text.size() - control_.stack.size() + 1);
  for (std::size_t index = 0; index <= text.size(); ++index) control_.stack[index] = text[index];
  ++control_.stacks_written;  // SYNC: stack written
  parent_bell_.ring();
}

template <typename Ready>
bool WorkerLoop::sleep_until(Ready ready, ipc::Deadline deadline) {
  while (!ready()) {
    control_.worker.prepare_wait();
    const bool late =
        !ready() && ipc::wait_one(bell_.waitable(), deadline).cause == ipc::Woken::Cause::kDeadline;
    control_.worker.cancel_wait();
    if (late) return false;
  }
  return true;
}

void WorkerLoop::await_task() {
  const auto has_task = [&] { return !control_.tasks.empty() || control_.stop.load() != 0; };
  const auto epoch_ended = [&] { return control_.epochs_ended.load() != epochs_ended_; };
  while (!has_task()) {
    if (epoch_ended()) {
      epochs_ended_ = control_.epochs_ended.load();
      trim_at_ = ipc::Clock::now() + kIdleTime;
    }
    if (!sleep_until([&] { return has_task() || epoch_ended(); }, trim_at_)) {
      ipc::trim_heap();
      trim_at_ = ipc::kNever;
    }
  }
}

std::optional<WorkerLoop::Job> WorkerLoop::next() {
  for (;;) {
    await_task();
    const std::optional<Task> task = control_.tasks.pop();
    if (!task) return std::nullopt;
    task_ = *task;
    control_.started.store(task_.id, std::memory_order_relaxed);
    timer_.begin(task_.message);
    if (cancelled()) {
      reply({.status = Status::kSkipped});
      continue;
    }
    if (std::holds_alternative<BeginEpoch>(task_.message)) {
      epochs_ended_ = control_.epochs_ended.load();
      trim_at_ = ipc::kNever;
    }
    try {
      return Job{task_.message, slot_.open(task_)};
    } catch (const std::system_error& error) {
      // Batches would be wrong without the message, so the worker cannot go on.
      if (!is_fetch(task_.message)) throw;
      slot_.close();
      reply({.status = Status::kNoRoom,
             .os_error = error.code().value(),
             .manifest = {.size = slot_.shortfall()}});
    }
  }
}

bool WorkerLoop::cancelled() const {
  return is_fetch(task_.message) && task_.id <= control_.cancelled_through.load();
}

Extent WorkerLoop::ask_for_room(std::uint64_t size) {
  control_.replies.push(
      {.task = task_.id, .status = Status::kNeedsRoom, .manifest = {.size = size}});
  monitor_bell_.ring();
  sleep_until([&] { return !control_.grants.empty(); });
  return control_.grants.pop().value();
}

void WorkerLoop::publish(Status status) {
  Reply answer{.status = status};
  try {
    if (status == Status::kSkipped || status == Status::kLeaving) slot_.pack({});
    answer.manifest = slot_.seal();
  } catch (const std::system_error& error) {
    answer = {.status = Status::kNoRoom,
              .os_error = error.code().value(),
              .manifest = {.size = slot_.shortfall()}};
  }
  answer.holds_slot = slot_.close() ? 1U : 0U;
  reply(answer);
}

void WorkerLoop::await_stop() {
  sleep_until([&] { return control_.stop.load() != 0; });
}

void WorkerLoop::close_files() {
  if (!ipc::close_open_files()) return;
  control_.files_closed.store(1);
  parent_bell_.ring();
}

void WorkerLoop::reply(Reply reply) {
  reply.task = task_.id;
  reply.timing = timer_.finish();
  control_.replies.push(reply);
  control_.parent.notify(parent_bell_);
  // Nobody else would come for a cancelled task's slot, send what is held back, or
  // see to a worker whose job has ended.
  if (reply.status == Status::kLeaving || std::holds_alternative<Release>(task_.message) ||
      task_.id <= control_.cancelled_through.load() || control_.backlog.load() != 0) {
    monitor_bell_.ring();
  }
}

}  // namespace ringloader::engine
