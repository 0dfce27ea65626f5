#include "ringloader/memory/slot_sizer.hpp"

#include <algorithm>
#include <system_error>

namespace ringloader::engine {
namespace {

// Room for a manifest and a few small tensors. No piece is smaller.
constexpr std::uint64_t kLeastPiece = std::uint64_t{32} << 10;
// What a storage costs beside its bytes: padding, and its entry in the manifest.
constexpr std::uint64_t kOverhead = 2 * kAlignment;

std::uint64_t with_slack(std::uint64_t size) {
  return std::min(size + (size / 8) + kLeastPiece, std::max(size, kMaxBatchSize));
}

// Follows a rise at once, and a fall slowly.
std::uint64_t recent_peak(std::uint64_t peak, std::uint64_t latest) {
  return std::max(latest, peak - (peak / 32));
}

}  // namespace

void SlotSizer::prepare(SlotPool& pool, std::size_t in_flight) {
  const std::scoped_lock lock(mutex_);
  if (&pool != pool_) {
    pool_->expect(this, 0);
    expected_ = 0;
  }
  pool_ = &pool;
  in_flight_ = in_flight;
}

void SlotSizer::rest() {
  const std::scoped_lock lock(mutex_);
  pool_->expect(this, 0);
  expected_ = 0;
}

// Where the user keeps a part of each batch, the hole that the rest leaves is a little too short
// for the next. Lending that hole with a second piece keeps the pool from growing by whole batches.
SlotLeases SlotSizer::lend(std::size_t request_size) {
  std::unique_lock lock(mutex_);
  SlotPool& pool = *pool_;
  const std::uint64_t needed = std::max<std::uint64_t>(batch_size_, request_size);
  const std::uint64_t size = with_slack(needed);
  const std::uint64_t least = std::max({largest_storage_, size / 2, std::uint64_t{request_size}});
  lock.unlock();

  SlotLeases leases;
  try {
    leases.push_back(pool.take(size, least));
    const std::uint64_t got = leases.front().extent().size;
    // No slack here: what is kept of this piece would cut it into holes too short for the next.
    if (got < size) leases.push_back(pool.take(needed - std::min(needed, got) + kLeastPiece));
  } catch (const std::system_error&) {  // This batch may be smaller than the last ones.
    if (leases.empty()) leases.push_back(pool.take(request_size + kLeastPiece));
  }
  return leases;
}

// The leases at least doubles while it is small, so a batch of many storages asks only a few times.
Lease SlotSizer::extend(const SlotLeases& leases, std::uint64_t size) {
  constexpr std::uint64_t kMostToGuess = std::uint64_t{64} << 20;
  std::uint64_t lent = 0;
  for (const Lease& piece : leases) lent += piece.extent().size;
  if (size > kMaxBatchSize - std::min(lent, kMaxBatchSize)) {
    return pool().take(std::max(size, size + lent));  // Which names the limit.
  }
  const std::uint64_t guess = leases.size() > 2 ? std::min(lent, kMostToGuess) : 0;
  try {
    return pool().take(std::max(with_slack(size), guess), size);
  } catch (const std::system_error&) {
    return pool().take(size);
  }
}

void SlotSizer::learn(const Payload& batch) {
  std::uint64_t largest = 0;
  for (const Storage& storage : batch.storages) {
    largest = std::max<std::uint64_t>(largest, storage.size);
  }
  const std::scoped_lock lock(mutex_);
  batch_size_ = recent_peak(batch_size_, batch.size() + (kOverhead * batch.storages.size()));
  largest_storage_ = recent_peak(largest_storage_, largest);
  // The loop holds a batch or two as well, and holes cost some more.
  const std::uint64_t needed = with_slack(batch_size_) * (in_flight_ + 3) * 3 / 2;
  if (needed > expected_ || needed < expected_ / 4) {
    expected_ = needed;
    pool_->expect(this, needed);
  }
}

SlotPool::Usage SlotSizer::usage() {
  return pool().usage();
}

SlotPool& SlotSizer::pool() {
  const std::scoped_lock lock(mutex_);
  return *pool_;
}

}  // namespace ringloader::engine
