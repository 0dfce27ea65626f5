#include "ringloader/memory/slot_pool.hpp"

#include <algorithm>
#include <system_error>

#include "ringloader/batch/payload.hpp"
#include "ringloader/ipc/per_process.hpp"

namespace ringloader::engine {
namespace {

// Memory is backed and given back in multiples of this.
constexpr std::uint64_t kGranule = std::uint64_t{2} << 20;

bool is_in_a_fork(const SlotPool::Ended& lease, const std::vector<std::uint64_t>& living) {
  const auto fork = std::ranges::lower_bound(living, lease.first_fork);
  return fork != living.end() && *fork < lease.end_fork;
}

struct PinnedPool : SlotPool {
  PinnedPool() : SlotPool({.least_chunk = 4 * kGranule, .least_cap = 0, .whole_chunks = true}) {}
};

}  // namespace

SlotPool& plain_pool() {
  return ipc::per_process<SlotPool>();
}

SlotPool& pinned_pool() {
  return ipc::per_process<PinnedPool>();
}

Lease SlotPool::take(std::uint64_t size, std::uint64_t least) {
  if (size > kMaxBatchSize) {
    throw std::system_error(std::make_error_code(std::errc::not_enough_memory),
                            "a batch needs " + std::to_string(size) +
                                " bytes of shared memory, and ringloader's limit is " +
                                std::to_string(kMaxBatchSize >> 30) + " GiB");
  }
  size = round_up(size, kAlignment);
  const std::scoped_lock lock(mutex_);
  if (!in_forks_.empty() && !warm_.best_fit(size)) free_what_forks_left();
  if (!warm_.best_fit(std::min(size, least))) grow(round_up(size, kGranule));

  Extent extent = warm_.best_fit(size).value_or(warm_.largest().value());
  extent.size = std::min(extent.size, size);
  warm_.remove(extent);
  Chunk& chunk = *chunks_.at(extent.chunk);
  chunk.leased += extent.size;
  return {*this, chunk, extent};
}

void SlotPool::grow(std::uint64_t size) {
  if (!cold_.best_fit(size)) add_chunk(size);
  Extent extent = cold_.best_fit(size).value();
  if (!options_.whole_chunks) extent.size = size;
  const Chunk& chunk = *chunks_.at(extent.chunk);
  try {
    chunk.segment.back(chunk.mapping, extent.offset, extent.size);
  } catch (const std::system_error&) {
    chunk.segment.give_back(extent.offset, extent.size);
    if (chunk.segment.size() == extent.size) {
      cold_.remove(extent);
      chunks_.erase(extent.chunk);
    }
    throw;
  }
  cold_.remove(extent);
  warm_.add(extent);
}

// Chunks grow with the pool, so their number, and that of descriptors, grows as its logarithm.
void SlotPool::add_chunk(std::uint64_t size) {
  std::uint64_t total = 0;
  for (const auto& [id, chunk] : chunks_) total += chunk->segment.size();
  const std::uint64_t roomy = options_.whole_chunks ? total / 4 : std::max(total / 2, 4 * size);
  std::shared_ptr<Chunk> chunk;
  try {
    const std::uint64_t wanted = std::max({size, roomy, options_.least_chunk});
    chunk = std::make_shared<Chunk>(ipc::Segment::reserve(round_up(wanted, kGranule)));
  } catch (const std::system_error&) {  // Address space may be limited.
    chunk = std::make_shared<Chunk>(ipc::Segment::reserve(size));
  }
  cold_.add({chunk->id, 0, chunk->segment.size()});
  chunks_.emplace(chunk->id, chunk);
}

void SlotPool::end_lease(const Extent& extent, std::optional<std::uint64_t> first_fork,
                         bool device_reads) {
  if (origin_.inherited()) return;
  const std::scoped_lock lock(mutex_);
  if (!first_fork) return free(extent);
  const Ended lease{extent, *first_fork, ipc::end_exposure()};
  if (device_reads) return on_device_.push_back(lease);
  settle(lease);
  trim();
}

void SlotPool::settle(const Ended& lease) {
  if (lease.first_fork == lease.end_fork || !is_in_a_fork(lease, ipc::living_forks())) {
    free(lease.extent);
  } else {
    in_forks_.push_back(lease);
  }
}

void SlotPool::free(const Extent& extent) {
  chunks_.at(extent.chunk)->leased -= extent.size;
  warm_.add(extent);
}

void SlotPool::free_what_forks_left() {
  const std::vector<std::uint64_t> living = ipc::living_forks();
  std::erase_if(in_forks_, [&](const Ended& lease) {
    if (is_in_a_fork(lease, living)) return false;
    free(lease.extent);
    return true;
  });
}

void SlotPool::trim() {
  while (warm_.total() > cap_) {
    if (!close_an_idle_chunk() && !cool_a_range(warm_.total() - cap_)) break;
  }
}

bool SlotPool::close_an_idle_chunk() {
  const auto idle = std::find_if(chunks_.rbegin(), chunks_.rend(),
                                 [](const auto& entry) { return entry.second->leased == 0; });
  if (idle == chunks_.rend()) return false;
  const std::uint64_t id = idle->first;
  Chunk& chunk = *idle->second;
  chunk.registration.reset();
  chunk.segment.give_back(0, chunk.segment.size());  // Forked children still have it mapped.
  warm_.remove_chunk(id);
  cold_.remove_chunk(id);
  chunks_.erase(id);
  if (chunk_closed_) chunk_closed_();
  return true;
}

bool SlotPool::cool_a_range(std::uint64_t excess) {
  if (options_.whole_chunks) return false;
  const Extent range = warm_.largest().value();
  const std::uint64_t start = round_up(range.offset, kGranule);
  const std::uint64_t end = range.end() / kGranule * kGranule;
  if (end <= start) return false;
  const std::uint64_t size = std::min(end - start, round_up(excess, kGranule));
  if (!chunks_.at(range.chunk)->segment.give_back(end - size, size)) return false;
  warm_.remove({range.chunk, end - size, size});
  cold_.add({range.chunk, end - size, size});
  return true;
}

void SlotPool::expect(const void* user, std::uint64_t size) {
  if (origin_.inherited()) return;
  const std::scoped_lock lock(mutex_);
  expectations_[user] = size;
  if (size == 0) expectations_.erase(user);
  cap_ = options_.least_cap;
  // Whole chunks come in steps, and one that was closed too eagerly would be registered again.
  const std::uint64_t step = options_.whole_chunks ? options_.least_chunk : 0;
  for (const auto& [other, expected] : expectations_) cap_ = std::max(cap_, expected + step);
  trim();
}

void SlotPool::tidy() {
  const std::scoped_lock lock(mutex_);
  free_what_forks_left();
  trim();
}

std::vector<SlotPool::Ended> SlotPool::take_on_device() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(on_device_, {});
}

void SlotPool::free_ended(const std::vector<Ended>& leases) {
  const std::scoped_lock lock(mutex_);
  for (const Ended& lease : leases) settle(lease);
  trim();
}

void SlotPool::on_chunk_closed(std::function<void()> listener) {
  const std::scoped_lock lock(mutex_);
  chunk_closed_ = std::move(listener);
}

SlotPool::Usage SlotPool::usage() const {
  const std::scoped_lock lock(mutex_);
  Usage usage{.idle = warm_.total(), .chunks = chunks_.size()};
  for (const auto& [id, chunk] : chunks_) usage.in_use += chunk->leased;
  for (const Ended& lease : in_forks_) usage.in_forks += lease.extent.size;
  return usage;
}

}  // namespace ringloader::engine
