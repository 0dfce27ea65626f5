#include "ringloader/pipeline/history.hpp"

#include <algorithm>
#include <functional>

namespace ringloader::engine {
namespace {

constexpr std::size_t kSlowBatchesKept = 3;
constexpr std::size_t kSlowSamplesKept = 8;
// A shorter time may be no more than a step of the coarse clock.
constexpr std::uint64_t kLeastSlowSample = 17'000'000;

template <typename Slow, typename... Fields>
void keep_slowest(std::vector<Slow>& slowest, std::size_t most, std::uint64_t time,
                  const Fields&... fields) {
  if (slowest.size() == most && time <= slowest.back().time) return;
  slowest.insert(std::ranges::upper_bound(slowest, time, std::greater(), &Slow::time),
                 Slow{time, fields...});
  if (slowest.size() > most) slowest.pop_back();
}

}  // namespace

void LoaderHistory::record(const Scheduler::Delivery& delivery, PinRoute route) {
  const Result& result = delivery.result;
  if (result.status != Status::kDone || result.failure) return;
  const Timing& timing = result.timing;
  const std::scoped_lock lock(mutex_);
  ++stats_.batches;
  stats_.bytes += result.payload.size();
  stats_.pin_route = route;
  for (const Stage& stage : kStages) stats_.workers.*stage.time += timing.*stage.time;

  if (stats_.by_worker.size() <= delivery.worker) stats_.by_worker.resize(delivery.worker + 1);
  Stats::OfWorker& worker = stats_.by_worker[delivery.worker];
  ++worker.batches;
  if (timing.is_first != 0) worker.first_fetch = std::max(worker.first_fetch, timing.fetch);

  keep_slowest(stats_.slowest, kSlowBatchesKept, timing.fetch + timing.collate, delivery.request);
  if (timing.slowest_sample >= kLeastSlowSample) {
    keep_slowest(stats_.slowest_samples, kSlowSamplesKept, timing.slowest_sample, delivery.request,
                 timing.slowest_place, timing.is_first != 0 && timing.slowest_place == 0);
  }
}

void LoaderHistory::record_epoch(ipc::Clock::duration time, std::size_t workers) {
  {
    const std::scoped_lock lock(mutex_);
    ++stats_.epochs;
    stats_.by_worker.resize(workers);
  }
  record_wait(time, /*for_first_batch=*/true);
}

void LoaderHistory::record_wait(ipc::Clock::duration time, bool for_first_batch) {
  const std::scoped_lock lock(mutex_);
  stats_.waited += nanoseconds_in(time);
  if (!for_first_batch) return;
  stats_.starts += nanoseconds_in(time);
  if (stats_.epochs <= 1) stats_.first_start += nanoseconds_in(time);
}

void LoaderHistory::record_step(ipc::Clock::duration time) {
  const std::scoped_lock lock(mutex_);
  stats_.computed += nanoseconds_in(time);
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
