#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "ringloader/batch/payload.hpp"
#include "ringloader/ipc/handle_queue.hpp"
#include "ringloader/workers/child/claims.hpp"
#include "ringloader/workers/child/mailbox.hpp"
#include "ringloader/workers/protocol/manifest.hpp"
#include "ringloader/workers/protocol/protocol.hpp"

namespace ringloader::engine {

/// A worker's side of the slot: claim() while collating, pack() the batch, drop it, seal() and
/// close().
class Slot {
 public:
  /// Asks the parent for a piece of at least that size. Empty if there is none to be had.
  using Ask = std::function<Extent(std::uint64_t size)>;

  Slot(Mailbox& mailbox, Ask ask, ipc::HandleQueue to_parent = {})
      : mailbox_(mailbox), ask_(std::move(ask)), to_parent_(std::move(to_parent)) {}

  /// Starts on a task's slot, and returns the request that it held.
  Payload open(const Task& task);

  /// False between tasks, and in a process that the worker has forked.
  bool is_open() const { return task_ != 0 && !origin_.inherited(); }

  /// Memory for one storage, which will then be sent with no copy. It is the holder's for as long
  /// as the storage's owner lives, even after the batch has gone. It is on the heap if it
  /// is small, or if the slot is not open.
  Storage claim(std::size_t size);
  /// Sends a copy of the handle with the batch, and returns its place. Empty if there is no room.
  std::optional<std::uint64_t> attach(ipc::NativeHandle handle);
  /// Copies in every storage that is not a claim. A later pack() replaces this one.
  void pack(Draft draft);
  /// Writes the manifest and returns its place. A claim that is still held is sent as a copy, so
  /// that its holder cannot change a batch that has been delivered.
  Extent seal();

  /// Ends the task, also where seal() has failed. Returns whether any of its claims is still held.
  bool close();
  /// The size of the last piece that could not be had.
  std::uint64_t shortfall() const { return shortfall_; }

 private:
  struct Block {
    Extent extent;
    std::shared_ptr<ChunkView> chunk;
    bool held = false;
    bool packed = false;

    std::byte* data() const { return chunk->at(extent); }
  };

  void note_dropped();
  Extent carve(std::uint64_t size);
  Block allocate(std::uint64_t size, bool own_pages = false);
  Extent place(const View& view, bool is_tensor = true);

  const ipc::Origin origin_;
  Mailbox& mailbox_;
  Ask ask_;
  ipc::HandleQueue to_parent_;
  Claims claims_;
  std::vector<Extent> released_;  // Claims of earlier tasks, of which the parent has yet to hear.

  std::uint64_t task_ = 0;
  std::vector<Extent> room_;
  std::map<const std::byte*, Block> claimed_;
  std::optional<ipc::HandleQueue> attached_;
  std::uint64_t attached_count_ = 0;
  bool keeps_claims_ = false;
  Manifest manifest_;
  std::uint64_t shortfall_ = 0;
};

}  // namespace ringloader::engine
