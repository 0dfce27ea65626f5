#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "ringloader/batch/payload.hpp"
#include "ringloader/workers/child/mailbox.hpp"
#include "ringloader/workers/protocol/manifest.hpp"
#include "ringloader/workers/protocol/protocol.hpp"

namespace ringloader::engine {

/// A worker's side of the slot: claim() while collating, pack() the batch, drop it, then seal().
class Slot {
 public:
  /// Asks the parent for a piece of at least that size. Empty if there is none to be had.
  using Ask = std::function<Extent(std::uint64_t size)>;

  Slot(Mailbox& mailbox, Ask ask) : mailbox_(mailbox), ask_(std::move(ask)) {}

  /// Starts on a task's slot, and returns the request that it held.
  Payload open(const Task& task);

  /// Memory for one storage, which will then be sent with no copy. It is the holder's for as long
  /// as the storage's owner lives, even after the batch has gone. A small one is on the heap.
  Storage claim(std::size_t size);
  /// The claim of this task that is exactly that range, if it is still held.
  std::optional<Storage> claimed(const std::byte* data, std::size_t size) const;
  /// Copies in every storage that is not a claim. A later pack() replaces this one.
  void pack(Draft draft);
  /// Writes the manifest and returns its place. A claim that is still held is sent as a copy, so
  /// that its holder cannot change a batch that has been delivered.
  Extent seal();

  bool holds_claims() const;
  /// The size of the last piece that could not be had.
  std::uint64_t shortfall() const { return shortfall_; }

 private:
  struct Block {
    Extent extent;
    std::shared_ptr<ChunkView> chunk;
    std::weak_ptr<void> holder;
    bool packed = false;

    std::byte* data() const { return chunk->at(extent); }
    bool reusable() const { return !packed && holder.expired(); }
  };

  Block allocate(std::uint64_t size);
  Extent carve(std::uint64_t size);
  Extent place(const View& view);

  Mailbox& mailbox_;
  Ask ask_;
  std::vector<Extent> room_;
  std::map<const std::byte*, Block> claims_;
  std::vector<Block> kept_;
  Manifest manifest_;
  std::uint64_t shortfall_ = 0;
};

}  // namespace ringloader::engine
