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

  std::uint64_t batches = 0;
  std::uint64_t bytes = 0;
  std::uint64_t waited = 0;    ///< The loop, for a batch.
  std::uint64_t computed = 0;  ///< The loop, between two batches.
  Timing workers;              ///< Summed over the workers.
  std::uint64_t restarts = 0;
  std::uint64_t prefetch_hits = 0;  ///< Epochs whose first batches were loaded ahead.
  std::uint64_t prefetch_misses = 0;
  std::vector<SlowBatch> slowest;  ///< The slowest first.
  PinRoute pin_route = PinRoute::kNone;
  SlotPool::Usage memory;
};

/// What one loader keeps from epoch to epoch: its statistics, and how large its slots have to be.
class LoaderHistory {
 public:
  const std::shared_ptr<SlotSizer>& sizer() const { return sizer_; }

  void record(const Scheduler::Delivery& delivery, PinRoute route);
  void record_loop(ipc::Clock::duration computed, ipc::Clock::duration waited);
  void record_restart();
  void record_guess(bool right);
  Stats stats() const;

 private:
  std::shared_ptr<SlotSizer> sizer_ = std::make_shared<SlotSizer>();
  mutable std::mutex mutex_;
  Stats stats_;
};

}  // namespace ringloader::engine
