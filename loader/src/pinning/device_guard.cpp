#include "ringloader/pinning/device_guard.hpp"

#include <cstdlib>

#include "ringloader/ipc/this_process.hpp"

namespace ringloader::engine {
namespace {

// In an epoch, small batches share a fence, which costs about as much as copying this.
constexpr std::uint64_t kLeastFenced = std::uint64_t{1} << 20;
// Devices that pass a fence within this time were idle. Busy ones lose nothing by the wait.
constexpr std::chrono::milliseconds kIdleFenceTime{2};
constexpr std::chrono::milliseconds kRequestInterval{250};
// A main thread that has not taken a request for this long is taken to launch nothing.
constexpr std::chrono::seconds kAsleepTime{1};
// A kernel that never ends, such as a receive from a dead rank, must not keep the process alive.
constexpr std::chrono::seconds kStopTime{3};

struct RegisteredView {
  explicit RegisteredView(const ipc::Segment& segment) : mapping(segment) {}

  ipc::Mapping mapping;
  std::shared_ptr<void> registration;  // Last, so that it ends before the mapping.
};

}  // namespace

void DeviceGuard::start(Requester requester) {
  const std::scoped_lock lock(registration_mutex_, mutex_);
  if (!driver_) driver_.emplace();
  if (requester != nullptr) requester_ = requester;
  if (running_ || stopping_) return;
  ipc::start_thread("ringloader-cuda", [this] { run(); }).detach();
  running_ = true;
  pinned_pool().on_device_change([] { instance().on_pool_change(); });
  // It comes after the driver's own handlers, and so runs before them.
  std::ignore = std::atexit([] { instance().stop(); });
}

// A chunk is one registration, so no storage in it can span two.
std::byte* DeviceGuard::register_chunk(Chunk& chunk, int device) {
  const std::scoped_lock lock(registration_mutex_);
  if (!chunk.registration) {
    const auto view = std::make_shared<RegisteredView>(chunk.segment);
    const std::span range(view->mapping.data(), view->mapping.size());
    view->registration = driver_.value().register_range(device, range);
    ipc::keep_in_children(range);  // The driver may have taken it out of forks.
    chunk.registration = std::shared_ptr<void>(view, range.data());
  }
  return static_cast<std::byte*>(chunk.registration.get());
}

void DeviceGuard::fence() {
  const SlotPool::DeviceUse use = pinned_pool().device_use();
  Lock lock(mutex_);
  const bool was_requested = std::exchange(requested_at_, std::nullopt).has_value();
  if (was_requested) changed_.notify_all();
  const bool may_be_idle = needs_fence(use) && pending_.empty();
  const bool has_enough = use.dropped - fenced_ >= (use.in_epoch ? kLeastFenced : 1);
  if (stopping_ || !(may_be_idle || has_enough)) return;

  lock.unlock();
  Pending recorded{driver_.value().record_fences(), use.dropped};
  lock.lock();
  pending_.push_back(std::move(recorded));
  fenced_ = use.dropped;
  changed_.notify_all();
  if (may_be_idle && changed_.wait_for(lock, kIdleFenceTime, [&] { return pending_.empty(); })) {
    lock.unlock();
    pinned_pool().close_surplus();
  }
}

bool DeviceGuard::take_request() {
  const std::scoped_lock lock(mutex_);
  changed_.notify_all();
  return std::exchange(requested_at_, std::nullopt).has_value();
}

void DeviceGuard::stop() {
  Lock lock(mutex_);
  if (std::exchange(stopping_, true)) return;
  changed_.notify_all();
  changed_.wait_for(lock, kStopTime, [&] { return !running_; });
}

// Whether memory can go back to the OS only after a fence that no next() would record.
bool DeviceGuard::needs_fence(const SlotPool::DeviceUse& use) const {
  return use.has_surplus || (!use.in_epoch && use.dropped > fenced_);
}

void DeviceGuard::request_fence() {
  if (requested_at_ || stopping_) return;
  requested_at_ = ipc::Clock::now();
  if (requester_ != nullptr) requester_();
}

// It asks at once: the main thread may have dropped a batch as the last thing before it sleeps.
void DeviceGuard::on_pool_change() {
  const SlotPool::DeviceUse use = pinned_pool().device_use();
  const std::scoped_lock lock(mutex_);
  if (!needs_fence(use)) return;
  request_fence();
  changed_.notify_all();
}

// On a thread of its own, so that a long step on the device never holds up a pin thread.
void DeviceGuard::run() {
  Lock lock(mutex_);
  while (!stopping_) pending_.empty() ? await_request(lock) : await_oldest(lock);
  running_ = false;
  changed_.notify_all();
}

void DeviceGuard::await_oldest(Lock& lock) {
  const Pending oldest = pending_.front();
  lock.unlock();
  try {
    for (const CudaDriver::Fence& fence : oldest.fences) driver_.value().await(fence);
    pinned_pool().free_dropped(oldest.dropped);
  } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch)
    // The context is broken, which the program's own next call reports.
  }
  lock.lock();
  pending_.pop_front();
  changed_.notify_all();
}

void DeviceGuard::await_request(Lock& lock) {
  const SlotPool::DeviceUse use = pinned_pool().device_use();
  if (needs_fence(use) && !requested_at_) {
    const auto has_news = [&] { return stopping_ || requested_at_ || !pending_.empty(); };
    if (!changed_.wait_for(lock, kRequestInterval, has_news)) request_fence();
  } else if (!use.has_surplus) {
    changed_.wait(lock);
  } else if (const auto asleep_at = requested_at_.value() + kAsleepTime;
             ipc::Clock::now() < asleep_at) {
    changed_.wait_until(lock, asleep_at);
  } else {
    lock.unlock();
    pinned_pool().close_surplus();
    lock.lock();
  }
}

}  // namespace ringloader::engine
