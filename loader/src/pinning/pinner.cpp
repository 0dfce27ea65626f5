#include "ringloader/pinning/pinner.hpp"

#include <set>
#include <stdexcept>

#include "ringloader/ipc/process.hpp"
#include "ringloader/pinning/device_guard.hpp"
#include "ringloader/pinning/sole_tensors.hpp"

namespace ringloader::engine {
namespace {

// Staged until the race test of `./dev test-gpu` has passed on a real GPU.
constexpr PinRoute kDefaultRoute = PinRoute::kStaged;

// One long kernel on any stream keeps every dropped batch from reuse. Once this many wait, and this
// many bytes, further batches are copied. A loop is seldom more than a few steps ahead of its GPU.
constexpr std::uint64_t kMostDroppedBatches = 6;
constexpr std::uint64_t kMostDroppedBytes = std::uint64_t{64} << 20;

constexpr const char* kOtherThread = "its iterator is driven from another thread than the main one";

struct GivenReasons {
  std::mutex mutex;
  std::set<std::string> all;
};

PinRoute requested_route() {
  const std::string name = ipc::environment_variable("RINGLOADER_PIN");
  if (name.empty()) return kDefaultRoute;
  if (name == "direct") return PinRoute::kDirect;
  if (name == "staged") return PinRoute::kStaged;
  throw std::invalid_argument("RINGLOADER_PIN must be 'direct' or 'staged', not '" + name + "'");
}

// Whether pin_in_place() has moved it.
bool is_registered(const Storage& storage) {
  return storage.lease != nullptr && storage.data != storage.lease->data();
}

bool devices_are_behind(const Payload& next) {
  const SlotPool::DeviceUse use = pinned_pool().device_use();
  return use.dropped - use.freed >= std::max(kMostDroppedBytes, kMostDroppedBatches * next.size());
}

}  // namespace

Pinner::Pinner(Options options, SlotSizer& sizer, std::size_t in_flight)
    : options_(std::move(options)),
      sizer_(sizer),
      in_flight_(in_flight),
      route_(requested_route()) {
  try {
    if (route_ == PinRoute::kDirect) {
      if (!options_.cuda_device) throw std::runtime_error("the accelerator is not a CUDA device");
      if (!options_.on_main_thread) throw std::runtime_error(kOtherThread);
      DeviceGuard::instance().start(options_.request_fence);
      needs_fence_ = true;
    }
    sizer_.prepare(route_ == PinRoute::kDirect ? pinned_pool() : plain_pool(), in_flight_);
  } catch (const std::runtime_error& error) {
    fall_back(error.what());
  }
}

void Pinner::enter_thread() const {
  if (options_.cuda_device) CudaDriver::relax_this_thread();
}

void Pinner::pin(Payload& payload) {
  if (options_.build) return build(payload);
  if (!pin_in_place(payload, std::vector(payload.storages.size(), true))) stage(payload, true);
}

bool Pinner::pin_in_place(Payload& payload, const std::vector<bool>& wanted) {
  if (route_ != PinRoute::kDirect || devices_are_behind(payload)) return false;
  try {
    for (std::size_t index = 0; index < wanted.size() && route_ == PinRoute::kDirect; ++index) {
      Storage& storage = payload.storages[index];
      if (!wanted[index] || !storage.is_tensor || storage.lease == nullptr) continue;
      // Another iterator of the same loader may have turned the sizer to the other pool.
      if (!storage.lease->is_from(pinned_pool())) return false;
      storage.data = DeviceGuard::instance().register_chunk(storage.lease->chunk(),
                                                            options_.cuda_device.value()) +
                     storage.lease->extent().offset;
    }
  } catch (const std::runtime_error& error) {
    fall_back(error.what());
  }
  return route_ == PinRoute::kDirect;
}

void Pinner::build(Payload& payload) {
  if (route_ == PinRoute::kDirect) pin_in_place(payload, find_sole_tensors(payload));
  payload.built = options_.build(payload);
  // What has been copied is free at once. The sizes stay, for the statistics.
  for (Storage& storage : payload.storages) {
    if (!is_registered(storage)) storage = {.size = storage.size};
  }
}

void Pinner::hand_over(Payload& payload) {
  // The route may have changed since pin().
  if (route_ == PinRoute::kStaged && !payload.built) stage(payload, false);
  for (const Storage& storage : payload.storages) {
    if (guarded_ && is_registered(storage)) storage.lease->expose_to_device();
  }
}

void Pinner::stage(Payload& payload, bool on_pin_thread) const {
  std::vector<Storage*> pageable;
  std::vector<std::size_t> sizes;
  for (Storage& storage : payload.storages) {
    if (!storage.is_tensor || storage.staged || storage.size == 0) continue;
    pageable.push_back(&storage);
    sizes.push_back(storage.size);
  }
  if (pageable.empty()) return;
  std::vector<Storage> pinned = options_.allocate(sizes, on_pin_thread);
  for (std::size_t index = 0; index < pageable.size(); ++index) {
    Storage& storage = *pageable[index];
    std::memcpy(pinned[index].data, storage.data, storage.size);
    storage = {pinned[index].data, storage.size,   std::move(pinned[index].owner), nullptr,
               /*is_tensor=*/true, /*staged=*/true};
  }
}

void Pinner::fence(bool on_main_thread) {
  if (!needs_fence_) return;
  if (!on_main_thread) return fall_back(kOtherThread);
  try {
    DeviceGuard::instance().fence();
  } catch (const std::runtime_error& error) {
    fall_back(error.what());
  }
}

void Pinner::fall_back(const std::string& reason) {
  if (route_.exchange(PinRoute::kStaged) == PinRoute::kStaged) return;
  sizer_.prepare(plain_pool(), in_flight_);
  auto& given = ipc::per_process<GivenReasons>();
  const std::scoped_lock lock(mutex_, given.mutex);
  if (given.all.insert(reason).second) {
    warning_ = "ringloader pins batches by copying them, because " + reason + ".";
  }
}

std::optional<std::string> Pinner::take_warning() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(warning_, std::nullopt);
}

}  // namespace ringloader::engine
