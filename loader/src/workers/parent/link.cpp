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
  auto [reading_end, writing_end] = ipc::HandleQueue::open();
  channel_.send(worker, {kHandleQueue}, writing_end.handle());
  handle_queue_ = std::move(reading_end);
  control_segment_.reset();
  // Or each worker would hold the descriptors of all that were forked before it.
  for (const ipc::NativeHandle handle :
       {worker_bell_.handle().native(), parent_bell_.handle().native(),
        handle_queue_.handle().native(), worker.waitable().native}) {
    uninherited_.push_back(ipc::close_in_children(handle));
  }
}

void Link::rest() const {
  ++control_.epochs_ended;
  notify_worker();
}

void Link::share_chunk(Chunk& chunk) {
  if (shared_chunks_.contains(chunk.id)) return;
  channel_.send(process(), {kSegment, chunk.id, chunk.segment.size()}, chunk.segment.handle());
  shared_chunks_.emplace(chunk.id, SharedChunk{chunk.weak_from_this(), chunk.shrinks});
}

void Link::forget_closed_chunks() {
  for (auto entry = shared_chunks_.begin(); entry != shared_chunks_.end();) {
    auto& [id, shared] = *entry;
    const std::shared_ptr<Chunk> chunk = shared.chunk.lock();
    if (!chunk) {
      channel_.send(process(), {kForget, id});
      entry = shared_chunks_.erase(entry);
      continue;
    }
    if (const std::uint64_t shrinks = chunk->shrinks; shrinks != shared.shrinks) {
      channel_.send(process(), {kShrunk, id});
      shared.shrinks = shrinks;
    }
    ++entry;
  }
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
