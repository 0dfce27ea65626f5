// The records of a cache, in one nameless segment that any number of processes share with no lock.
//
//   header | a word for each block | a flag for each page of the table | table | blocks
//
// A writer reserves room, writes its record there, and publishes it with one atomic write to the
// table. Until then nobody else can find the record, so a death at any step costs only room.
// Nothing is evicted. clear() begins a new generation, which hides the records of the last. A
// generation can be claimed for one state of a dataset, and then serves no other.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "ringloader/batch/payload.hpp"
#include "ringloader/cache/blocks.hpp"
#include "ringloader/cache/budget.hpp"
#include "ringloader/ipc/fork.hpp"

namespace ringloader {

/// The state of a cache, over all processes, since it was made or last cleared.
struct CacheInfo {
  std::uint64_t hits = 0;
  std::uint64_t misses = 0;
  std::uint64_t samples = 0;
  std::uint64_t bytes = 0;
  std::uint64_t max_bytes = 0;
};

namespace engine {

class Record;

class Store : public std::enable_shared_from_this<Store> {
 public:
  struct Options {
    std::uint64_t length = 0;                ///< Of the dataset.
    std::optional<std::uint64_t> max_bytes;  ///< Without it, the store draws on the default budget.
    std::uint64_t copies = 1;  ///< How many ranks of this machine each fill such a store.
  };

  static std::shared_ptr<Store> create(const Options& options);
  /// The store that has these segments() in another process.
  static std::shared_ptr<Store> attach(std::vector<ipc::Segment> segments);
  Store(const Store&) = delete;
  ~Store();

  std::vector<const ipc::Segment*> segments() const;

  /// Null if there is no such record. Otherwise it counts as a hit.
  std::shared_ptr<Record> find(std::uint64_t index);
  /// The same for a generation that must still be the store's. It counts nothing.
  std::shared_ptr<Record> look_up(std::uint64_t index, Generation generation);
  /// Returns how many hits and misses there were before this one.
  std::uint64_t count_hit();
  /// Call this before loading the sample, so that what was loaded before a clear() is dropped.
  Generation count_miss();
  /// Room for a record with parts of these sizes. Null if the store is full, has the record
  /// already, or has been cleared since `generation`.
  std::shared_ptr<Record> reserve(std::uint64_t index, Generation generation,
                                  std::vector<std::uint64_t> sizes);

  /// Records that are held stay valid, and their memory is freed after them.
  void clear();
  /// The same, but the counts of hits and misses go on.
  void drop_records() { end_generation(generation()); }
  /// This process has done with the store. The last of those that created or attached it drops the
  /// records, so that forked children which merely inherited the store hold no memory.
  void release();
  /// The generation for this digest of a dataset. One that belongs to another digest is ended,
  /// unless that has been in use since a later time. The answer is then 0, which no record has.
  Generation claim(std::uint64_t digest, std::uint64_t since);
  Generation generation() const;
  /// Hits and misses, which cost less to read than info().
  std::pair<std::uint64_t, std::uint64_t> counts() const;
  /// Words that start as zero, for the front end to share among its processes.
  std::span<Word> notes() const;
  CacheInfo info() const;
  /// True for only one call in all processes.
  bool claim_warning();

 private:
  friend class Record;
  struct Header;
  struct Layout;

  Store(ipc::Segment segment, const Layout& layout, std::shared_ptr<Budget> budget);

  /// A read-only view of the blocks, which is made on first use. Null if the OS refuses it.
  std::byte* readable_blocks();
  /// Copies from the blocks, with no system call if that view has been made.
  void read_head(std::uint64_t offset, std::span<std::byte> target) const;
  std::uint64_t entry(std::uint64_t index) const;
  bool publish(std::uint64_t index, Generation generation, std::uint64_t offset);
  void end_generation(Generation ending);
  void unpublish(std::uint64_t index, Generation generation, std::uint64_t offset);
  void each_entry(const std::function<void(Word&)>& visit) const;

  bool charge(Generation generation, std::uint64_t size);
  void refund(Generation generation, std::uint64_t size);
  void give_to_budget(std::uint64_t size) const;
  /// The offset of a range that is now pinned, and is nobody else's.
  std::optional<std::uint64_t> allocate(Generation generation, std::uint64_t size);

  ipc::Segment segment_;
  ipc::Mapping view_;  // Of all that comes before the blocks.
  ipc::SegmentCopier copier_;
  std::shared_ptr<Budget> budget_;
  Header& header_;
  std::span<std::atomic<bool>> backed_;
  std::span<Word> table_;
  std::uint64_t start_;  // Of the blocks. The offsets of records count from here.
  Blocks blocks_;
  ipc::Origin origin_;
  std::atomic<bool> is_released_{false};
  std::atomic<ipc::Mapping*> readable_{nullptr};  // It is owned, and set with no lock.
};

}  // namespace engine
}  // namespace ringloader
