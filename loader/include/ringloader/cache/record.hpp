#pragma once

#include "ringloader/cache/store.hpp"
#include "ringloader/ipc/fork.hpp"

namespace ringloader::engine {

/// One sample in a store, as a list of parts. Its bytes stay as they are while this object lives.
class Record : public std::enable_shared_from_this<Record> {
 public:
  /// From this size on, a part is mapped and not copied.
  static constexpr std::uint64_t kLeastMapped = std::uint64_t{1} << 20;

  Record(const Record&) = delete;
  /// A record that was reserved and not published gives its room back.
  ~Record();

  /// Fills a reserved record. A refusal by the OS is a std::system_error.
  void write(std::span<const ByteSpan> parts);
  /// Lets every process find the record, unless another writer has been faster.
  void publish();
  /// Lets another record take its place. Its room stays taken until the generation ends.
  void discard() { store_->unpublish(index_, generation_, offset_); }

  std::size_t parts() const { return sizes_.size(); }
  std::uint64_t size(std::size_t part) const { return sizes_.at(part); }
  /// Fills `target` with the part's bytes from `offset` on.
  void read(std::size_t part, std::span<std::byte> target, std::uint64_t offset = 0) const;
  /// The part, in memory that is the caller's to edit and to keep.
  Storage take(std::size_t part);
  /// The part, in memory that the caller may keep and must only read. It costs no system call.
  Storage lend(std::size_t part);

 private:
  friend class Store;
  struct Header;
  class MappedPart;

  Record(std::shared_ptr<Store> store, std::uint64_t index, Generation generation)
      : store_(std::move(store)), index_(index), generation_(generation) {}

  /// Places the parts, and returns the size of the whole.
  std::uint64_t lay_out(std::vector<std::uint64_t> sizes);
  /// Pins a published record. False if it is another index's, or has been cleared.
  bool open(std::uint64_t offset);
  bool pin(std::uint64_t size);
  /// Drops the pins that were kept for forked children which have since ended.
  static void unpin_after_forks();

  std::shared_ptr<Store> store_;
  std::uint64_t index_;
  Generation generation_;
  std::uint64_t offset_ = 0;
  std::uint64_t size_ = 0;
  std::vector<std::uint64_t> sizes_;
  std::vector<std::uint64_t> starts_;
  Bytes head_;  // A copy of the first bytes, which spares small parts a system call each.
  Blocks::Run pinned_;
  bool unpublished_ = false;
  std::optional<std::uint64_t> first_fork_;  // Set once a part has been mapped.
  ipc::Origin origin_;
};

}  // namespace ringloader::engine
