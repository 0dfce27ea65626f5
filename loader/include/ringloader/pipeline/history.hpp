#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "ringloader/pinning/route.hpp"
#include "ringloader/pipeline/scheduler.hpp"

namespace ringloader::engine {

/// Times are in nanoseconds.
struct Stats {
  struct SlowBatch {
    std::uint64_t time;
    Request request;
  };

  struct SlowSample {
    std::uint64_t time;
    Request request;
    std::uint32_t place;
    bool is_first;  ///< The first that its worker loaded in an epoch.
  };

  struct OfWorker {
    std::uint64_t batches = 0;
    std::uint64_t first_fetch = 0;  ///< The longest fetch of an epoch's first batch.
  };

  std::uint64_t batches = 0;
  std::uint64_t bytes = 0;
  std::uint64_t waited = 0;       ///< The loop, for a batch.
  std::uint64_t computed = 0;     ///< The loop, between two batches.
  std::uint64_t device_busy = 0;  ///< The part of `waited` in which the device still had work.
  std::uint64_t sampling = 0;     ///< The sampler's part of `waited`, where there are no workers.
  std::uint64_t epochs = 0;
  std::uint64_t starts = 0;       ///< The part of `waited` that came before an epoch's first batch.
  std::uint64_t first_start = 0;  ///< The part of that which belongs to the first epoch.
  Timing workers;                 ///< The stages, summed over the workers.
  bool has_workers = true;        ///< If not, the loop's own process counts as the one worker.
  std::vector<OfWorker> by_worker;
  std::uint64_t restarts = 0;
  std::uint64_t prefetch_hits = 0;  ///< Epochs whose first batches were loaded ahead.
  std::uint64_t prefetch_misses = 0;
  std::vector<SlowBatch> slowest;  ///< The slowest first.
  /// Without those that are slow only for opening the dataset, as each worker's first may be.
  std::vector<SlowSample> slowest_samples;
  PinRoute pin_route = PinRoute::kNone;
  SlotPool::Usage memory;
};

/// What one loader keeps from epoch to epoch: its statistics, and how large its slots have to be.
class LoaderHistory {
 public:
  const std::shared_ptr<SlotSizer>& sizer() const { return sizer_; }

  void record(const Scheduler::Delivery& delivery, PinRoute route);
  /// A batch that the loop has loaded itself. Its request is needed only if it is_among_slowest().
  void record_local(const Timing& timing, std::uint64_t sampling, const Request& request);
  bool is_among_slowest(const Timing& timing) const;
  /// An epoch has begun, and the loop has waited for `time` while the front end set it up.
  void record_epoch(ipc::Clock::duration time, std::size_t workers);
  void record_wait(ipc::Clock::duration time, bool for_first_batch);
  void record_step(ipc::Clock::duration time);
  void record_device_busy(ipc::Clock::duration time);
  void record_restart();
  void record_guess(bool right);
  std::uint64_t batches() const;
  Stats stats() const;

 private:
  void add(std::size_t worker, const Timing& timing, const Request& request);

  std::shared_ptr<SlotSizer> sizer_ = std::make_shared<SlotSizer>();
  mutable std::mutex mutex_;
  Stats stats_;
};

}  // namespace ringloader::engine
