#include "ringloader/workers/child/mailbox.hpp"

#include <algorithm>
#include <system_error>

namespace ringloader::engine {
namespace {

// It divides the pool's granule, so a stripe that holds any lent byte is backed throughout.
constexpr std::uint64_t kStripe = std::uint64_t{64} << 10;

}  // namespace

ChunkView::ChunkView(const ipc::Segment& segment)
    : mapping_(segment), populated_(round_up(segment.size(), kStripe) / kStripe) {}

void ChunkView::populate(const Extent& extent) {
  if (shrunk_.load() && shrunk_.exchange(false)) populated_.assign(populated_.size(), false);
  std::size_t first = extent.offset / kStripe;
  std::size_t end = round_up(extent.end(), kStripe) / kStripe;
  while (first < end && populated_[first]) ++first;
  while (first < end && populated_[end - 1]) --end;
  if (first == end) return;
  for (std::size_t stripe = first; stripe < end; ++stripe) populated_[stripe] = true;
  mapping_.populate(first * kStripe, (end - first) * kStripe);
}

void Mailbox::deliver(std::uint64_t id, ipc::Segment segment) {
  const std::scoped_lock lock(mutex_);
  segments_.emplace(id, std::move(segment));
  delivered_.notify_one();
}

void Mailbox::forget(std::uint64_t id) {
  const std::scoped_lock lock(mutex_);
  segments_.erase(id);
  chunks_.erase(id);
}

void Mailbox::mark_shrunk(std::uint64_t id) {
  const std::scoped_lock lock(mutex_);
  if (const auto known = chunks_.find(id); known != chunks_.end()) known->second->mark_shrunk();
}

ipc::Segment& Mailbox::await(std::unique_lock<std::mutex>& lock, std::uint64_t id) {
  delivered_.wait(lock, [&] { return segments_.contains(id); });
  ipc::Segment& segment = segments_.at(id);
  if (!segment.handle()) {
    throw std::system_error(std::make_error_code(std::errc::too_many_files_open),
                            "a ringloader worker could not receive a descriptor for shared memory");
  }
  return segment;
}

ipc::Segment Mailbox::take(std::uint64_t id) {
  std::unique_lock lock(mutex_);
  ipc::Segment segment = std::move(await(lock, id));
  segments_.erase(id);
  return segment;
}

std::shared_ptr<ChunkView> Mailbox::chunk(std::uint64_t id) {
  std::unique_lock lock(mutex_);
  if (const auto known = chunks_.find(id); known != chunks_.end()) return known->second;
  auto view = std::make_shared<ChunkView>(await(lock, id));
  segments_.erase(id);
  chunks_.emplace(id, view);
  return view;
}

}  // namespace ringloader::engine
