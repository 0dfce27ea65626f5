#include "ringloader/pinning/device_guard.hpp"

#include "ringloader/ipc/this_process.hpp"

namespace ringloader::engine {
namespace {

struct RegisteredView {
  explicit RegisteredView(const ipc::Segment& segment) : mapping(segment) {}

  ipc::Mapping mapping;
  std::shared_ptr<void> registration;  // Last, so that it ends before the mapping.
};

}  // namespace

void DeviceGuard::require_driver() {
  const std::scoped_lock lock(mutex_);
  if (!driver_) driver_.emplace();
}

// A chunk is one registration, so no storage in it can span two.
std::byte* DeviceGuard::register_chunk(Chunk& chunk, int device) {
  const std::scoped_lock lock(registration_mutex_);
  if (!chunk.registration) {
    const auto view = std::make_shared<RegisteredView>(chunk.segment);
    view->registration =
        driver_.value().register_range(device, {view->mapping.data(), view->mapping.size()});
    chunk.registration = std::shared_ptr<void>(view, view->mapping.data());
  }
  return static_cast<std::byte*>(chunk.registration.get());
}

// If recording fails, the leases are never freed: nothing shows that the device is done with them.
void DeviceGuard::fence() {
  std::vector<SlotPool::Ended> leases = pinned_pool().take_on_device();
  if (leases.empty()) return;
  Batch batch{driver_.value().record_fences(), std::move(leases)};
  const std::scoped_lock lock(mutex_);
  waiting_.push_back(std::move(batch));
  fenced_.notify_one();
  if (!has_thread_) {
    ipc::start_thread("ringloader-cuda", [this] { free_as_fences_pass(); }).detach();
    has_thread_ = true;
  }
}

// On a thread of its own, so that a long step on the device never holds up a pin thread.
void DeviceGuard::free_as_fences_pass() {
  for (;;) {
    std::unique_lock lock(mutex_);
    fenced_.wait(lock, [&] { return !waiting_.empty(); });
    const Batch batch = std::move(waiting_.front());
    waiting_.pop_front();
    lock.unlock();
    try {
      for (const CudaDriver::Fence& fence : batch.fences) driver_.value().await(fence);
    } catch (const std::runtime_error&) {
      continue;  // The context is broken, which the program's own next call reports.
    }
    pinned_pool().free_ended(batch.leases);
  }
}

}  // namespace ringloader::engine
