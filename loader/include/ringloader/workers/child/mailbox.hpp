#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "ringloader/ipc/segment.hpp"
#include "ringloader/memory/range_set.hpp"

namespace ringloader::engine {

/// A worker's mapping of one chunk.
class ChunkView {
 public:
  explicit ChunkView(const ipc::Segment& segment);

  std::byte* at(const Extent& extent) const { return mapping_.data() + extent.offset; }
  /// Maps the pages that this process has not touched yet, all at once.
  void populate(const Extent& extent);
  /// Some pages are no longer mapped. Any thread may call this.
  void mark_shrunk() { shrunk_ = true; }

 private:
  ipc::Mapping mapping_;
  std::vector<bool> populated_;
  std::atomic<bool> shrunk_{false};
};

/// The segments that a worker has been sent. One thread delivers, and the loop's thread takes.
class Mailbox {
 public:
  void deliver(std::uint64_t id, ipc::Segment segment);
  void forget(std::uint64_t id);
  void mark_shrunk(std::uint64_t id);

  /// These wait for the delivery, and throw std::system_error if the OS refused it.
  ipc::Segment take(std::uint64_t id);
  std::shared_ptr<ChunkView> chunk(std::uint64_t id);

 private:
  ipc::Segment& await(std::unique_lock<std::mutex>& lock, std::uint64_t id);

  std::mutex mutex_;
  std::condition_variable delivered_;
  std::map<std::uint64_t, ipc::Segment> segments_;
  std::map<std::uint64_t, std::shared_ptr<ChunkView>> chunks_;
};

}  // namespace ringloader::engine
