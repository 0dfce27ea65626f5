#include "ringloader/workers/parent/link.hpp"

#include <new>

namespace ringloader::engine {

Link::Link(std::pair<ipc::HandleChannel, ipc::Handle> ends)
    : channel_(std::move(ends.first)),
      child_end_(std::move(ends.second)),
      control_segment_(ipc::Segment::create(sizeof(ControlBlock))),
      control_memory_(*control_segment_),
      control_(*new (control_memory_.data()) ControlBlock) {}

void Link::connect(ipc::ProcessId id, const ipc::Doorbell& monitor_bell) {
  child_end_ = {};
  const ipc::Process& worker = process_.emplace(id, channel_);
  worker.tie_to_this_process();
  channel_.send(worker, {kControlBlock}, control_segment_.value().handle());
  channel_.send(worker, {kWorkerBell}, worker_bell_.handle());
  channel_.send(worker, {kParentBell}, parent_bell_.handle());
  channel_.send(worker, {kMonitorBell}, monitor_bell.handle());
  control_segment_.reset();
}

void Link::share_chunk(Chunk& chunk) {
  if (shared_chunks_.contains(chunk.id)) return;
  channel_.send(process(), {kSegment, chunk.id, chunk.segment.size()}, chunk.segment.handle());
  shared_chunks_.emplace(chunk.id, chunk.weak_from_this());
}

void Link::forget_closed_chunks() {
  std::erase_if(shared_chunks_, [&](const auto& entry) {
    if (!entry.second.expired()) return false;
    channel_.send(process(), {kForget, entry.first});
    return true;
  });
}

std::uint64_t Link::send(const ipc::Segment& segment) {
  channel_.send(process(), {kSegment, next_segment_, segment.size()}, segment.handle());
  return next_segment_++;
}

std::string Link::read_stack(ipc::Deadline deadline) const {
  const std::uint64_t before = control_.stacks_written.load();
  const auto written = [&] {
    return control_.stacks_written.load() != before;
  };  // SYNC: stack written
  channel_.send(process(), {kStack});
  bool rang = false;
  while (!written() &&
         ipc::wait_one(parent_bell_.waitable(), deadline).cause == ipc::Woken::Cause::kReady) {
    rang = true;
  }
  if (rang) parent_bell_.ring();  // That ring may have been meant for the pin thread.

  std::string text;
  if (!written()) return text;
  for (const auto& message : control_.stack) {
    if (message == '\0') break;
    text += message;
  }
  return text;
}

}  // namespace ringloader::engine
