#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "ringloader/ipc/fork.hpp"
#include "ringloader/ipc/segment.hpp"
#include "ringloader/memory/range_set.hpp"

namespace ringloader::engine {

class SlotPool;

/// One segment of a pool.
struct Chunk : std::enable_shared_from_this<Chunk> {
  explicit Chunk(ipc::Segment memory);

  std::uint64_t id;  ///< Never used twice in a process.
  ipc::Segment segment;
  ipc::Mapping mapping;
  std::shared_ptr<void> registration;     ///< With CUDA. Last, so that it ends before the mapping.
  std::uint64_t leased = 0;               ///< The pool's count of bytes that are not free.
  std::atomic<std::uint64_t> shrinks{0};  ///< How often a range of it has gone back to the OS.
};

/// The only right to a range of the pool, which it gives back when it ends. That may happen on any
/// thread and at any time; in a forked child nothing happens.
class Lease {
 public:
  Lease() = default;
  Lease(SlotPool& pool, Chunk& chunk, Extent extent)
      : pool_(&pool), chunk_(&chunk), extent_(extent) {}
  Lease(Lease&& other) noexcept { swap(other); }
  Lease& operator=(Lease other) noexcept {
    swap(other);
    return *this;
  }
  ~Lease();

  const Extent& extent() const { return extent_; }
  Chunk& chunk() const { return *chunk_; }
  bool is_from(const SlotPool& pool) const { return pool_ == &pool; }
  std::byte* data() const { return chunk_->mapping.data() + extent_.offset; }

  /// Moves the first `size` bytes to a lease of their own.
  Lease split(std::uint64_t size);
  /// The user can read it from now on, and so can any child that the process forks.
  void expose();
  /// Has it behave as private memory across forks. It must be exposed, and be whole pages. False
  /// if that cannot be had.
  bool keep_private();
  /// A device may read it from now on, even after the lease has ended.
  void expose_to_device() { device_reads_ = true; }

 private:
  void swap(Lease& other) noexcept;

  SlotPool* pool_ = nullptr;
  Chunk* chunk_ = nullptr;
  Extent extent_;
  std::optional<std::uint64_t> first_fork_;
  ipc::ForkRule privacy_;
  bool device_reads_ = false;
};

}  // namespace ringloader::engine
