// After `x.to("cuda", non_blocking=True)` a loop drops `x` while the copy is still queued. So a
// lease on registered memory, when it ends, only joins a queue in the pool. fence() then marks a
// point in every stream of every context, and the queue is freed once the devices have passed it.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <string>

#include "ringloader/ipc/per_process.hpp"
#include "ringloader/memory/slot_pool.hpp"
#include "ringloader/pinning/cuda_driver.hpp"

namespace ringloader::engine {

/// Registers the pinned pool with CUDA, and keeps its slots from reuse while a device reads them.
/// It belongs to the memory, since all loaders share the pool.
class DeviceGuard {
 public:
  static DeviceGuard& instance() { return ipc::per_process<DeviceGuard>(); }

  /// Loads the driver on first use. These three throw std::runtime_error with the reason why the
  /// direct route cannot be had.
  void require_driver();
  /// Returns where a device can read the chunk. That is a second mapping of it, so that nothing is
  /// pinned but what is given an address there.
  std::byte* register_chunk(Chunk& chunk, int device);
  /// Never call it from a deleter: it breaks a graph capture in progress.
  void fence();

 private:
  struct Batch {
    std::vector<CudaDriver::Fence> fences;
    std::vector<SlotPool::Ended> leases;
  };

  [[noreturn]] void free_as_fences_pass();

  std::mutex registration_mutex_;
  std::mutex mutex_;
  std::optional<CudaDriver> driver_;
  std::condition_variable fenced_;
  std::deque<Batch> waiting_;
  bool has_thread_ = false;
};

}  // namespace ringloader::engine
