// Each rule gives a diagnosis if its cause is the main one, and the first such rule wins.
#include "ringloader/diagnosis/diagnosis.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "text.hpp"

namespace ringloader::engine {
namespace {

using Finding = std::optional<Diagnosis>;

// A loop that loses less than this share of its time is not held back by its loader.
constexpr double kNegligibleWait = 0.05;
// The seconds that it costs the loop to take a batch from a worker, with a margin.
constexpr double kHandOver = 50e-6;
constexpr double kUnbounded = std::numeric_limits<double>::infinity();

// The figures as the rules compute with them.
struct Evidence : Figures {
  explicit Evidence(const Figures& figures) : Figures(figures) {}

  double work = work_seconds();
  double loop = wait_seconds + compute_seconds;
  double batch_count = static_cast<double>(batches);
  double epoch_count = static_cast<double>(epochs);
  double core_count = static_cast<double>(cores);
  /// The processes that load, which is the loop's own where there is no worker.
  double loaders = static_cast<double>(std::max<std::size_t>(worker_batches.size(), 1));
  double blocked = work - cpu_seconds - starved_seconds;
  bool fills_the_cores = has_workers && cpu_seconds >= 0.75 * core_count * loop;
  // On a busy machine each wait for storage ends in a wait for a core, so that is left aside.
  bool waits_for_storage = blocked > std::max(cpu_seconds, work / 8) && !fills_the_cores;
};

// Enough to make batches as fast as the loop takes them, as far as the cores allow.
std::size_t workers_to_try(const Evidence& seen) {
  const double step = seen.compute_seconds + seen.device_busy_seconds;
  const double needed = step > 0 ? 1.2 * seen.work / step : kUnbounded;
  const double per_core = seen.waits_for_storage ? seen.work / std::max(seen.cpu_seconds, 1e-9) : 1;
  const double most = std::min(seen.core_count * per_core, double{kMostWorkersAdvised});
  return std::max(seen.worker_batches.size() + 1,
                  static_cast<std::size_t>(std::ceil(std::min(needed, most))));
}

// Without workers, whatever the dataset and collating take can be moved out of the loop.
std::size_t first_workers(const Evidence& seen) {
  return seen.has_workers ? 0 : workers_to_try(seen);
}

Finding too_few_shards(const Evidence& seen) {
  const auto& counts = seen.worker_batches;
  if (!seen.is_stream || counts.empty()) return std::nullopt;
  const auto [least, most] = std::ranges::minmax(counts);
  if (most < 2 * seen.epochs) return std::nullopt;
  const char* remedy =
      ". Split the data into more shards of even size, at least one for each worker. Until then, "
      "more workers cannot help.";
  if (least == 0) {
    const auto busy = std::ranges::count_if(counts, [](auto count) { return count > 0; });
    return Diagnosis{Cause::kFewShards, text::join("The stream has too few shards: ", busy, " of ",
                                                   counts.size(), " workers get data", remedy)};
  }
  const bool is_uneven = most - least > seen.epochs;  // A `break` leaves them one apart.
  if (!is_uneven || 3 * std::reduce(counts.begin(), counts.end()) > 2 * counts.size() * most) {
    return std::nullopt;
  }
  return Diagnosis{Cause::kFewShards,
                   text::join("The stream has too few shards to share evenly: one worker gave ",
                              most, " batches and another ", least, remedy)};
}

// The slowest samples or, where those are not timed, the batches that are not slow just for being
// a worker's first.
std::vector<Figures::Slow> suspects(const Evidence& seen) {
  if (!seen.slowest_samples.empty()) return seen.slowest_samples;
  if (seen.times_samples || seen.is_stream || seen.slowest.empty()) return {};
  const auto& firsts = seen.first_fetch_seconds;
  const bool starts_slowly =
      !firsts.empty() && std::ranges::min(firsts) > seen.slowest.front().seconds / 2;
  return starts_slowly ? std::vector<Figures::Slow>() : seen.slowest;
}

Finding slow_samples(const Evidence& seen) {
  const std::vector<Figures::Slow> slowest = suspects(seen);
  if (slowest.empty()) return std::nullopt;
  const Figures::Slow& first = slowest.front();
  std::vector<std::string> keys;
  std::size_t slow = 0;
  double cost = 0;
  double cost_of_each_once = 0;
  for (const auto& one : slowest) {
    if (one.seconds < first.seconds / 4) break;
    ++slow;
    cost += one.seconds;
    if (std::ranges::find(keys, one.keys) != keys.end()) continue;
    keys.push_back(one.keys);
    cost_of_each_once += one.seconds;
  }
  if (slow == slowest.size() && slow > keys.size()) {  // They recur, and not every time is listed.
    cost = std::max(cost, cost_of_each_once * seen.epoch_count);
  }
  if (seen.batches < slow + keys.size()) return std::nullopt;
  const double usual = std::max(seen.work - cost, 0.0) / static_cast<double>(seen.batches - slow);
  if (first.seconds < 4 * usual || cost < 0.4 * seen.wait_seconds) return std::nullopt;

  std::string others;
  for (std::size_t at = 1; at < keys.size(); ++at) {
    others += (at == 1 ? " Others like it are at " : ", ") + keys[at];
  }
  return Diagnosis{Cause::kSlowSample,
                   text::join("One slow sample holds up the batches behind it: the one ",
                              seen.slowest_samples.empty() ? "among the indices " : "at index ",
                              first.keys, " takes ", text::duration(first.seconds),
                              ", and a usual batch ", text::duration(usual), ".", others,
                              others.empty() ? "" : ".", " Mend it or leave it out."),
                   first_workers(seen)};
}

Finding slow_start(const Evidence& seen) {
  const bool is_kept = seen.persistent_workers || !seen.has_workers;
  const auto& firsts = seen.first_fetch_seconds;
  const double slow_firsts =
      std::reduce(firsts.begin(), firsts.end()) * (is_kept ? 1 : seen.epoch_count);
  const double first_batches = seen.epoch_count * seen.loaders;
  const double later = seen.batch_count - first_batches;
  const double usual =
      later > 0 ? std::max(seen.work - slow_firsts, 0.0) / later : seen.work / seen.batch_count;
  // Any loader takes a batch's time for its first batch. That counts only if it is all the wait.
  const bool is_only_wait = later >= first_batches && seen.start_seconds >= 0.8 * seen.wait_seconds;
  if (!is_only_wait && seen.start_seconds - (seen.epoch_count * usual) < seen.wait_seconds / 2) {
    return std::nullopt;
  }
  const double recurring = seen.start_seconds - seen.first_start_seconds;
  if (is_kept && (seen.epochs < 2 || recurring < seen.first_start_seconds / 2)) {
    return Diagnosis{Cause::kFirstStart,
                     "Most of that was the start of the first epoch, " +
                         text::duration(seen.first_start_seconds) +
                         ", which is paid only once. Measure over more epochs."};
  }
  const double each = is_kept ? recurring / (seen.epoch_count - 1)
                              : seen.start_seconds / std::max(seen.epoch_count, 1.0);
  return Diagnosis{Cause::kEpochStart, "Each epoch starts slowly: its first batch takes " +
                                           text::duration(each) + " to come."};
}

Finding no_work_for_workers(const Evidence& seen) {
  if (seen.has_workers) return std::nullopt;
  if (seen.work < kHandOver * seen.batch_count &&
      seen.sampler_seconds < 2 * kHandOver * seen.batch_count) {
    return Diagnosis{Cause::kCheapBatches,
                     text::join("A batch takes only ",
                                text::Fixed{1e6 * seen.wait_seconds / seen.batch_count, 0},
                                " microseconds, so workers cannot help. Try larger batches.")};
  }
  if (seen.sampler_seconds <= seen.work) return std::nullopt;
  return Diagnosis{Cause::kSampler,
                   "Most of that is the sampler's, which runs in the loop's process even with "
                   "workers. Make the sampler cheaper."};
}

Finding idle_workers(const Evidence& seen) {
  if (seen.idle_seconds <= seen.work) return std::nullopt;
  return Diagnosis{Cause::kIdleWorkers,
                   "The workers are mostly idle, so the time goes to uneven batches, to the "
                   "sampler or to receiving batches."};
}

Finding slow_collating(const Evidence& seen) {
  if (seen.fetch_seconds >= seen.work / 2) return std::nullopt;
  const char* whole = seen.has_workers ? " of the workers' time." : " of the loading.";
  if (seen.send_seconds > seen.collate_seconds) {
    return Diagnosis{Cause::kSending, "Sending batches takes " +
                                          text::percent(seen.send_seconds / seen.work) + whole};
  }
  const bool has_spare_cores = seen.worker_batches.size() < seen.cores && !seen.fills_the_cores &&
                               seen.starved_seconds <= seen.work / 4;
  return Diagnosis{Cause::kCollating,
                   "Most of the work is in collating: collate_fn takes " +
                       text::percent(seen.collate_seconds / seen.work) + whole,
                   has_spare_cores ? workers_to_try(seen) : first_workers(seen)};
}

Finding slow_storage(const Evidence& seen) {
  if (!seen.waits_for_storage) return std::nullopt;
  return Diagnosis{
      Cause::kStorage,
      text::join(seen.has_workers ? "The workers wait" : "Loading waits",
                 " for storage or a network for ", text::percent(seen.blocked / seen.work),
                 seen.has_workers ? " of their time." : " of its time."),
      workers_to_try(seen)};
}

Diagnosis busy_cores(const Evidence& seen) {
  if (!seen.has_workers) {
    return {Cause::kSpareCores,
            "Most of the work is computing in the dataset, which workers can do beside the loop.",
            workers_to_try(seen)};
  }
  const bool is_starved = seen.starved_seconds > seen.work / 4;
  if (seen.worker_batches.size() < seen.cores && !is_starved && !seen.fills_the_cores) {
    return {Cause::kSpareCores,
            "Most of the work is computing in the dataset, and there are cores to spare.",
            workers_to_try(seen)};
  }
  return {Cause::kSaturatedCores,
          "The cores are saturated by the work in the dataset, so more workers cannot help."};
}

Diagnosis main_cause(const Evidence& seen) {
  for (const auto rule : {too_few_shards, slow_samples, slow_start, no_work_for_workers,
                          idle_workers, slow_collating, slow_storage}) {
    if (Finding finding = rule(seen)) return *finding;
  }
  return busy_cores(seen);
}

}  // namespace

Diagnosis diagnose(const Figures& figures) {
  if (figures.batches == 0) return {Cause::kNone, "No batch has come through the loader yet."};
  const Evidence seen(figures);
  const auto share_of = [&](double seconds) { return seen.loop > 0 ? seconds / seen.loop : 0; };
  const double covered = share_of(std::min(seen.device_busy_seconds, seen.wait_seconds));
  const double lost = share_of(seen.wait_seconds) - covered;
  const std::string device = covered < 0.01
                                 ? ""
                                 : " The loop waits for another " + text::percent(covered) +
                                       " while the device is still busy, which costs nothing.";
  if (lost < kNegligibleWait) {
    return {Cause::kNone, "The loader keeps up: the loop waits for " + text::percent(lost) +
                              " of its time." + device};
  }
  Diagnosis diagnosis = main_cause(seen);
  diagnosis.finding = text::join(
      "The loader holds the loop back, for ", text::percent(lost), " of its time.", device,
      seen.has_workers ? " " : " The loader has no workers. ", diagnosis.finding);
  return diagnosis;
}

}  // namespace ringloader::engine
