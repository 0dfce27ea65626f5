#include "ringloader/memory/slot_sizer.hpp"

#include <algorithm>
#include <atomic>
#include <system_error>

namespace ringloader::engine {
namespace {

// Room for a manifest and a few small tensors. No piece is smaller.
constexpr std::uint64_t kLeastPiece = std::uint64_t{32} << 10;
// What a storage costs beside its bytes: padding, and its entry in the manifest.
constexpr std::uint64_t kOverhead = 2 * kAlignment;

// Asking for a storage of this size costs a worker little beside filling it.
constexpr std::uint64_t kLeastAsked = std::uint64_t{4} << 20;
// No more is lent on a guess, so one odd batch cannot make every slot large.
constexpr std::uint64_t kMostToGuess = std::uint64_t{8} << 20;

constinit std::atomic<std::uint64_t> last_id{0};

// The loop holds a batch or two as well, and holes cost some more. Where batches are small it may
// hold and drop many at a time.
std::uint64_t memory_for(std::uint64_t slot_size, std::uint64_t in_flight) {
  return std::max(slot_size * (in_flight + 3) * 3 / 2,
                  std::min(64 * slot_size, std::uint64_t{128} << 20));
}

std::uint64_t with_slack(std::uint64_t size) {
  return std::min(size + (size / 8) + kLeastPiece, std::max(size, kMaxBatchSize));
}

// Follows a rise at once, and a fall slowly.
std::uint64_t recent_peak(std::uint64_t peak, std::uint64_t latest) {
  return std::max(latest, peak - (peak / 32));
}

}  // namespace

SlotSizer::SlotSizer() : id_(++last_id) {}

void SlotSizer::prepare(SlotPool& pool, std::size_t in_flight) {
  const std::scoped_lock lock(mutex_);
  if (&pool != pool_) pool_->expect(id_, 0);
  pool_ = &pool;
  in_flight_ = in_flight;
  keep_until(kept_until_);
}

void SlotSizer::begin_epoch() {
  const std::scoped_lock lock(mutex_);
  ++epochs_;
  keep_until(ipc::kNever);
}

void SlotSizer::rest() {
  if (origin_.inherited()) return;
  const std::scoped_lock lock(mutex_);
  if (--epochs_ == 0 && kept_until_ == ipc::kNever) keep_until(ipc::Clock::now() + kIdleTime);
}

void SlotSizer::release() {
  if (origin_.inherited()) return;
  const std::scoped_lock lock(mutex_);
  keep_until({});
}

void SlotSizer::keep_until(ipc::Deadline until) {
  kept_until_ = until;
  pool_->expect(id_, until > ipc::Clock::now() ? expected_ : 0, until);
}

// Where the user keeps a part of each batch, the hole that the rest leaves is a little too short
// for the next. Lending that hole with a second piece keeps the pool from growing by whole batches.
SlotLeases SlotSizer::lend(std::size_t request_size) {
  std::unique_lock lock(mutex_);
  SlotPool& pool = *pool_;
  const std::uint64_t needed = std::max<std::uint64_t>(slot_size_, request_size);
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

// The slot doubles while it is small, so a batch of many storages asks only a few times.
Lease SlotSizer::extend(const SlotLeases& leases, std::uint64_t size) {
  std::uint64_t lent = 0;
  for (const Lease& piece : leases) lent += piece.extent().size;
  if (size > kMaxBatchSize - std::min(lent, kMaxBatchSize)) {
    return pool().take(std::max(size, size + lent));  // Which names the limit.
  }
  if (size >= kLeastAsked) return pool().take(size);
  const std::uint64_t guess = leases.size() > 2 ? std::min(lent, kMostToGuess) : 0;
  try {
    return pool().take(std::max(with_slack(size), guess), size);
  } catch (const std::system_error&) {
    return pool().take(size);
  }
}

void SlotSizer::learn(const Payload& batch) {
  std::uint64_t in_slot = batch.body.size();
  std::uint64_t largest = 0;
  for (const Storage& storage : batch.storages) {
    in_slot += kOverhead;
    if (storage.size >= kLeastAsked) continue;
    in_slot += storage.size;
    largest = std::max<std::uint64_t>(largest, storage.size);
  }
  const std::scoped_lock lock(mutex_);
  batch_size_ = recent_peak(batch_size_, batch.size() + (kOverhead * batch.storages.size()));
  slot_size_ = recent_peak(slot_size_, std::min(in_slot, kMostToGuess));
  largest_storage_ = recent_peak(largest_storage_, largest);
  const std::uint64_t needed = memory_for(with_slack(batch_size_), in_flight_);
  if (needed > expected_ || needed < expected_ / 4) {
    expected_ = needed;
    keep_until(kept_until_);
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
