#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ringloader/ipc/handle_channel.hpp"
#include "ringloader/ipc/handle_queue.hpp"
#include "ringloader/ipc/process.hpp"
#include "ringloader/memory/lease.hpp"
#include "ringloader/workers/protocol/protocol.hpp"

namespace ringloader::engine {

/// The kernel objects that join a parent to one worker.
class Link {
 public:
  Link() : Link(ipc::HandleChannel::open()) {}

  /// What the worker's process has to be given, for WorkerLoop::join().
  const ipc::Handle& child_end() const { return child_end_; }
  /// The process exists: sends it the control block and the doorbells.
  void connect(ipc::ProcessId id, const ipc::Doorbell& monitor_bell);

  ControlBlock& control_block() const { return control_; }
  const ipc::Process& process() const { return process_.value(); }
  const ipc::Doorbell& parent_bell() const { return parent_bell_; }
  void notify_worker() const { control_.worker.notify(worker_bell_); }
  const ipc::HandleQueue& handle_queue() const { return handle_queue_; }
  /// An epoch has ended: the worker trims its heap unless another begins within kIdleTime.
  void rest() const;

  /// Sends the chunk, unless the worker has it.
  void share_chunk(Chunk& chunk);
  /// Has the worker unmap the chunks that the pool has closed, and tells it of those that shrank.
  void forget_closed_chunks();
  /// Returns the id by which the worker takes it.
  std::uint64_t send(const ipc::Segment& segment);
  /// Where the worker's code is. Empty if it has not said so by the deadline.
  std::string read_stack(ipc::Deadline deadline) const;

 private:
  struct SharedChunk {
    std::weak_ptr<Chunk> chunk;
    std::uint64_t shrinks;
  };

  explicit Link(std::pair<ipc::HandleChannel, ipc::Handle> ends);

  ipc::HandleChannel channel_;
  ipc::Handle child_end_;
  std::optional<ipc::Segment> control_segment_;
  ipc::Mapping control_memory_;
  ControlBlock& control_;
  ipc::Doorbell worker_bell_;
  ipc::Doorbell parent_bell_;
  std::optional<ipc::Process> process_;
  ipc::HandleQueue handle_queue_;
  std::vector<ipc::ForkRule> uninherited_;  // After the handles, so that it ends before them.
  std::map<std::uint64_t, SharedChunk> shared_chunks_;
  std::uint64_t next_segment_ = std::uint64_t{1} << 63;  // Above every chunk's id.
};

}  // namespace ringloader::engine
