#include "ringloader/memory/slot_pool.hpp"

#include <algorithm>
#include <system_error>

#include "ringloader/batch/payload.hpp"
#include "ringloader/ipc/per_process.hpp"

namespace ringloader::engine {
namespace {

// Memory is backed and given back in multiples of this.
constexpr std::uint64_t kGranule = std::uint64_t{2} << 20;

struct PinnedPool : SlotPool {
  PinnedPool() : SlotPool({.least_chunk = 4 * kGranule, .least_cap = 0, .whole_chunks = true}) {}
};

}  // namespace

// Locks the pool. Closing a chunk waits for CUDA and the OS, so it is left until the lock is free.
class SlotPool::Change {
 public:
  explicit Change(SlotPool& pool) : pool_(pool), lock_(pool.mutex_) {}
  Change(const Change&) = delete;

  ~Change() {
    lock_.unlock();
    for (const auto& chunk : closed_) {
      chunk->registration.reset();
      chunk->segment.give_back(0, chunk->segment.size());  // Forked children still have it mapped.
    }
    closed_.clear();
    if (const auto listener = announce_ ? pool_.listener_.load() : nullptr) listener();
    if (const auto listener = pool_.device_listener_.load()) listener();
  }

  void close(std::shared_ptr<Chunk> chunk) { closed_.push_back(std::move(chunk)); }
  void announce() { announce_ = true; }

 private:
  SlotPool& pool_;
  std::unique_lock<std::mutex> lock_;
  std::vector<std::shared_ptr<Chunk>> closed_;
  bool announce_ = false;
};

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
  Change change(*this);
  const Ended lease{
      extent, first_fork ? ipc::ForkRange{*first_fork, ipc::end_exposure()} : ipc::ForkRange()};
  if (device_reads && first_fork) {
    dropped_ += extent.size;
    return on_device_.push_back(lease);
  }
  settle(lease);
  trim(change);
}

void SlotPool::settle(const Ended& lease) {
  if (!lease.forks.empty() && lease.forks.any_of(ipc::living_forks())) {
    in_forks_.push_back(lease);
  } else {
    free(lease.extent);
  }
}

void SlotPool::free(const Extent& extent) {
  chunks_.at(extent.chunk)->leased -= extent.size;
  warm_.add(extent);
}

void SlotPool::free_what_forks_left() {
  const std::vector<std::uint64_t> living = ipc::living_forks();
  std::erase_if(in_forks_, [&](const Ended& lease) {
    if (lease.forks.any_of(living)) return false;
    free(lease.extent);
    return true;
  });
}

void SlotPool::trim(Change& change, bool unregisters) {
  while (warm_.total() > cap_) {
    if (!close_an_idle_chunk(change, unregisters) && !cool_a_range(warm_.total() - cap_)) break;
    change.announce();
  }
}

bool SlotPool::close_an_idle_chunk(Change& change, bool unregisters) {
  const auto idle = std::find_if(chunks_.rbegin(), chunks_.rend(), [&](const auto& entry) {
    return entry.second->leased == 0 && (unregisters || !entry.second->registration);
  });
  if (idle == chunks_.rend()) return false;
  const std::uint64_t id = idle->first;
  change.close(std::move(idle->second));
  warm_.remove_chunk(id);
  cold_.remove_chunk(id);
  chunks_.erase(id);
  return true;
}

bool SlotPool::cool_a_range(std::uint64_t excess) {
  if (options_.whole_chunks) return false;
  const Extent range = warm_.largest().value();
  const std::uint64_t start = round_up(range.offset, kGranule);
  const std::uint64_t end = range.end() / kGranule * kGranule;
  if (end <= start) return false;
  const std::uint64_t size = std::min(end - start, round_up(excess, kGranule));
  Chunk& chunk = *chunks_.at(range.chunk);
  if (!chunk.segment.give_back(end - size, size)) return false;
  ++chunk.shrinks;
  warm_.remove({range.chunk, end - size, size});
  cold_.add({range.chunk, end - size, size});
  return true;
}

void SlotPool::expect(std::uint64_t user, std::uint64_t size, ipc::Deadline until) {
  if (origin_.inherited()) return;
  Change change(*this);
  if (size > options_.least_cap) {
    if (until < first_expiry()) change.announce();
    wishes_[user] = {size, until};
  } else if (const auto wish = wishes_.extract(user); wish && wish.mapped().until != ipc::kNever) {
    change.announce();  // Nobody need wait for it any more.
  }
  set_cap();
  trim(change);
}

void SlotPool::set_cap() {
  cap_ = options_.least_cap;
  // Whole chunks come in steps, and one that was closed too eagerly would be registered again.
  const std::uint64_t step = options_.whole_chunks ? options_.least_chunk : 0;
  for (const auto& [user, wish] : wishes_) cap_ = std::max(cap_, wish.size + step);
}

void SlotPool::tidy() {
  Change change(*this);
  const auto now = ipc::Clock::now();
  std::erase_if(wishes_, [&](const auto& entry) { return entry.second.until <= now; });
  set_cap();
  if (!in_forks_.empty()) free_what_forks_left();
  trim(change);
}

ipc::Deadline SlotPool::first_expiry() const {
  ipc::Deadline first = ipc::kNever;
  for (const auto& [user, wish] : wishes_) first = std::min(first, wish.until);
  return first;
}

ipc::Deadline SlotPool::next_expiry() const {
  const std::scoped_lock lock(mutex_);
  return first_expiry();
}

SlotPool::DeviceUse SlotPool::device_use() const {
  const auto is_idle = [](const auto& entry) { return entry.second->leased == 0; };
  const auto lasts = [](const auto& entry) { return entry.second.until == ipc::kNever; };
  const std::scoped_lock lock(mutex_);
  return {.dropped = dropped_,
          .freed = freed_,
          .has_surplus = warm_.total() > cap_ && std::ranges::any_of(chunks_, is_idle),
          .in_epoch = std::ranges::any_of(wishes_, lasts)};
}

void SlotPool::free_dropped(std::uint64_t dropped) {
  if (device_use().freed == dropped) return;
  Change change(*this);
  for (; freed_ < dropped; on_device_.pop_front()) {
    freed_ += on_device_.front().extent.size;
    settle(on_device_.front());
  }
  trim(change);
}

void SlotPool::close_surplus() {
  Change change(*this);
  trim(change, /*unregisters=*/true);
}

SlotPool::Usage SlotPool::usage() const {
  const std::scoped_lock lock(mutex_);
  Usage usage{.idle = warm_.total(), .chunks = chunks_.size()};
  for (const auto& [id, chunk] : chunks_) usage.in_use += chunk->leased;
  for (const Ended& lease : in_forks_) usage.in_forks += lease.extent.size;
  return usage;
}

}  // namespace ringloader::engine
