#include "ringloader/pipeline/history.hpp"

#include <algorithm>
#include <functional>

namespace ringloader::engine {
namespace {

constexpr std::size_t kSlowestKept = 3;

std::uint64_t nanoseconds(ipc::Clock::duration time) {
  return static_cast<std::uint64_t>(std::chrono::nanoseconds(time).count());
}

}  // namespace

void LoaderHistory::record(const Scheduler::Delivery& delivery, PinRoute route) {
  const Result& result = delivery.result;
  if (result.status != Status::kDone || result.failure) return;
  const std::scoped_lock lock(mutex_);
  ++stats_.batches;
  stats_.bytes += result.payload.size();
  stats_.pin_route = route;
  for (const auto phase : {&Timing::idle, &Timing::fetch, &Timing::collate, &Timing::send}) {
    stats_.workers.*phase += result.timing.*phase;
  }

  auto& slowest = stats_.slowest;
  const std::uint64_t time = result.timing.fetch + result.timing.collate;
  if (slowest.size() == kSlowestKept && time <= slowest.back().time) return;
  slowest.insert(std::ranges::upper_bound(slowest, time, std::greater(), &Stats::SlowBatch::time),
                 {time, delivery.request});
  if (slowest.size() > kSlowestKept) slowest.pop_back();
}

void LoaderHistory::record_loop(ipc::Clock::duration computed, ipc::Clock::duration waited) {
  const std::scoped_lock lock(mutex_);
  stats_.computed += nanoseconds(computed);
  stats_.waited += nanoseconds(waited);
}

void LoaderHistory::record_restart() {
  const std::scoped_lock lock(mutex_);
  ++stats_.restarts;
}

void LoaderHistory::record_guess(bool right) {
  const std::scoped_lock lock(mutex_);
  ++(right ? stats_.prefetch_hits : stats_.prefetch_misses);
}

Stats LoaderHistory::stats() const {
  const SlotPool::Usage memory = sizer_->usage();
  const std::scoped_lock lock(mutex_);
  Stats stats = stats_;
  stats.memory = memory;
  return stats;
}

}  // namespace ringloader::engine
