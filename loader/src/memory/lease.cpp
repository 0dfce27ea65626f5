#include "ringloader/memory/lease.hpp"

#include <atomic>

#include "ringloader/memory/slot_pool.hpp"

namespace ringloader::engine {
namespace {

constinit std::atomic<std::uint64_t> last_chunk_id{0};

}  // namespace

Chunk::Chunk(ipc::Segment memory)
    : id(++last_chunk_id), segment(std::move(memory)), mapping(segment) {}

Lease::~Lease() {
  privacy_.reset();
  if (extent_.size > 0) pool_->end_lease(extent_, first_fork_, device_reads_);
}

Lease Lease::split(std::uint64_t size) {
  Lease front(*pool_, *chunk_, {extent_.chunk, extent_.offset, size});
  extent_.offset += size;
  extent_.size -= size;
  return front;
}

void Lease::expose() {
  first_fork_ = ipc::begin_exposure();
}

// A device would go on reading the pages that were registered, whatever is mapped in their place.
bool Lease::keep_private() {
  if (is_from(pinned_pool())) return false;
  privacy_ = ipc::keep_private({data(), extent_.size}, chunk_->segment.handle(), extent_.offset);
  return privacy_ != nullptr;
}

void Lease::swap(Lease& other) noexcept {
  std::swap(pool_, other.pool_);
  std::swap(chunk_, other.chunk_);
  std::swap(extent_, other.extent_);
  std::swap(first_fork_, other.first_fork_);
  std::swap(privacy_, other.privacy_);
  std::swap(device_reads_, other.device_reads_);
}

}  // namespace ringloader::engine
