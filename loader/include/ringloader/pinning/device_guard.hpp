// After `x.to("cuda", non_blocking=True)` a loop drops `x` while the copy is still queued. So a
// lease on registered memory, when it ends, only joins a queue in the pool. fence() then marks a
// point in every stream of every context, and the queue is freed once the devices have passed it.
//
// Two of the driver's calls limit when things may happen:
// - Recording a fence breaks a graph capture. Only the main thread does it, at a moment that the
//   front end knows to be outside one. Where no next() is to come, the guard asks for such a
//   moment.
// - Unregistering waits for the devices, and launches may wait for it in turn. So fence() does it,
//   when it finds them idle. The guard's thread does it only if the main thread seems to be asleep.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>

#include "ringloader/ipc/per_process.hpp"
#include "ringloader/memory/slot_pool.hpp"
#include "ringloader/pinning/cuda_driver.hpp"

namespace ringloader::engine {

/// Registers the pinned pool with CUDA, and keeps its slots from reuse while a device reads them.
/// It belongs to the memory, since all loaders share the pool.
class DeviceGuard {
 public:
  /// Has the main thread call take_request() soon. Any thread may call it, and it must not block.
  using Requester = void (*)();

  static DeviceGuard& instance() { return ipc::per_process<DeviceGuard>(); }

  /// Loads the driver on first use. These three throw std::runtime_error with the reason why the
  /// direct route cannot be had.
  void start(Requester requester);
  /// Returns where a device can read the chunk. That is a second mapping of it, so that nothing is
  /// pinned but what is given an address there.
  std::byte* register_chunk(Chunk& chunk, int device);
  /// On the main thread, outside graph capture.
  void fence();

  /// Whether the guard has asked for a fence. If none follows, it asks again later.
  bool take_request();
  /// Ends the calls to the driver and to the requester, before either shuts down.
  void stop();

 private:
  struct Pending {
    std::vector<CudaDriver::Fence> fences;
    std::uint64_t dropped;  ///< The pool's count before they were recorded.
  };

  using Lock = std::unique_lock<std::mutex>;

  bool needs_fence(const SlotPool::DeviceUse& use) const;
  void request_fence();
  void on_pool_change();
  void run();
  void await_oldest(Lock& lock);
  void await_request(Lock& lock);

  std::mutex registration_mutex_;
  std::optional<CudaDriver> driver_;

  std::mutex mutex_;
  std::condition_variable changed_;
  Requester requester_ = nullptr;
  std::optional<ipc::Deadline> requested_at_;
  std::deque<Pending> pending_;
  std::uint64_t fenced_ = 0;  // How much of the pool's `dropped` has a fence.
  bool running_ = false;
  bool stopping_ = false;
};

}  // namespace ringloader::engine
