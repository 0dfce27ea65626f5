#include "ringloader/pipeline/history.hpp"

#include <algorithm>
#include <functional>

namespace ringloader::engine {
namespace {

constexpr std::size_t kSlowBatchesKept = 3;
constexpr std::size_t kSlowSamplesKept = 8;
// A shorter time may be no more than a step of the coarse clock.
constexpr std::uint64_t kLeastSlowSample = 17'000'000;

template <typename Slow>
bool has_room(const std::vector<Slow>& slowest, std::size_t most, std::uint64_t time) {
  return slowest.size() < most || time > slowest.back().time;
}

template <typename Slow, typename... Fields>
void keep_slowest(std::vector<Slow>& slowest, std::size_t most, std::uint64_t time,
                  const Fields&... fields) {
  if (!has_room(slowest, most, time)) return;
  slowest.insert(std::ranges::upper_bound(slowest, time, std::greater(), &Slow::time),
                 Slow{time, fields...});
  if (slowest.size() > most) slowest.pop_back();
}

}  // namespace

void LoaderHistory::record(const Scheduler::Delivery& delivery, PinRoute route) {
  const Result& result = delivery.result;
  if (result.status != Status::kDone || result.failure) return;
  const std::scoped_lock lock(mutex_);
  stats_.bytes += result.payload.size();
  stats_.pin_route = route;
  add(delivery.worker, result.timing, delivery.request);
}

void LoaderHistory::record_local(const Timing& timing, std::uint64_t sampling,
                                 const Request& request) {
  const std::scoped_lock lock(mutex_);
  stats_.sampling += sampling;
  add(0, timing, request);
}

bool LoaderHistory::is_among_slowest(const Timing& timing) const {
  const std::scoped_lock lock(mutex_);
  return has_room(stats_.slowest, kSlowBatchesKept, timing.fetch + timing.collate) ||
         (timing.slowest_sample >= kLeastSlowSample &&
          has_room(stats_.slowest_samples, kSlowSamplesKept, timing.slowest_sample));
}

void LoaderHistory::add(std::size_t worker, const Timing& timing, const Request& request) {
  ++stats_.batches;
  for (const auto time : kSummedTimes) stats_.workers.*time += timing.*time;

  if (stats_.by_worker.size() <= worker) stats_.by_worker.resize(worker + 1);
  Stats::OfWorker& totals = stats_.by_worker[worker];
  ++totals.batches;
  if (timing.is_first != 0) totals.first_fetch = std::max(totals.first_fetch, timing.fetch);

  keep_slowest(stats_.slowest, kSlowBatchesKept, timing.fetch + timing.collate, request);
  if (timing.slowest_sample >= kLeastSlowSample) {
    keep_slowest(stats_.slowest_samples, kSlowSamplesKept, timing.slowest_sample, request,
                 timing.slowest_place, timing.is_first != 0 && timing.slowest_place == 0);
  }
}

void LoaderHistory::record_epoch(ipc::Clock::duration time, std::size_t workers) {
  {
    const std::scoped_lock lock(mutex_);
    ++stats_.epochs;
    stats_.has_workers = workers > 0;
    stats_.by_worker.resize(std::max<std::size_t>(workers, 1));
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

void LoaderHistory::record_device_busy(ipc::Clock::duration time) {
  const std::scoped_lock lock(mutex_);
  stats_.device_busy += nanoseconds_in(time);
}

void LoaderHistory::record_restart() {
  const std::scoped_lock lock(mutex_);
  ++stats_.restarts;
}

void LoaderHistory::record_guess(bool right) {
  const std::scoped_lock lock(mutex_);
  ++(right ? stats_.prefetch_hits : stats_.prefetch_misses);
}

std::uint64_t LoaderHistory::batches() const {
  const std::scoped_lock lock(mutex_);
  return stats_.batches;
}

Stats LoaderHistory::stats() const {
  const SlotPool::Usage memory = sizer_->usage();
  const std::scoped_lock lock(mutex_);
  Stats stats = stats_;
  stats.memory = memory;
  std::erase_if(stats.slowest_samples, [&](const Stats::SlowSample& sample) {
    return sample.is_first && std::ranges::all_of(stats.by_worker, [&](const auto& worker) {
             return worker.first_fetch > sample.time / 2;
           });
  });
  return stats;
}

}  // namespace ringloader::engine
