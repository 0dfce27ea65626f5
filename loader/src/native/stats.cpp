// Adds to the engine's diagnosis what a C++ program can do about it.
#include <algorithm>
#include <cstdlib>
#include <ostream>

#include "ringloader/diagnosis/diagnosis.hpp"
#include "ringloader/ipc/this_process.hpp"
#include "runner.hpp"

namespace ringloader {
namespace {

// A launcher such as torchrun may have put several ranks on the machine.
std::size_t share_of_cores() {
  const char* ranks = std::getenv("LOCAL_WORLD_SIZE");
  const long count = ranks != nullptr ? std::max(std::strtol(ranks, nullptr, 10), 1L) : 1;
  return std::max<std::size_t>(ipc::usable_cores() / static_cast<std::size_t>(count), 1);
}

std::string remedy_for(engine::Cause cause, const detail::Run& run) {
  using engine::Cause;
  const Loader::Options& options = run.options;
  switch (cause) {
    case Cause::kSlowSample:
      if (options.workers == 0 || !options.in_order) return "";
      return " If the order may vary, enforce_ordering(false) lets other batches pass.";
    case Cause::kEpochStart:
      if (options.is_stream) return " Make the dataset's reset() cheaper, or epochs longer.";
      if (options.workers == 0 || run.loads_ahead) return " Make the sampler's reset() cheaper.";
      return " Set ringloader::Options().prefetch_next_epoch(true).";
    case Cause::kIdleWorkers:
      return " Try max_jobs(" + std::to_string(4 * options.max_jobs.value()) +
             "), or larger batches.";
    case Cause::kSending:
      return " Send less, or end with Stack<>, which writes straight into shared memory.";
    case Cause::kSaturatedCores:
      if (options.is_stream) return " Do less for each sample, or do it before training.";
      return " Do the repeatable steps once, with ringloader::cached(), and .map() the random ones "
             "over it.";
    default:
      return "";
  }
}

}  // namespace

std::string detail::name_samples(const engine::Request& request,
                                 std::optional<std::uint32_t> place) {
  if (!request) return "";
  const engine::Payload payload = engine::unflatten(*request);
  engine::Decoder decoder(payload);
  if (payload.body.empty() || decoder.tag() != engine::Tag::kIndices) return "";
  const std::vector<std::int64_t> indices = decoder.indices();
  if (place && *place < indices.size()) return std::to_string(indices[*place]);
  std::string list;
  for (const std::int64_t index : indices)
    list += (list.empty() ? "" : ", ") + std::to_string(index);
  return "[" + list + "]";
}

LoaderStats detail::stats_of(const Run& run) {
  LoaderStats stats{engine::figures_of(run.history->stats(), name_samples)};
  stats.bad_samples = run.budget.left_out();
  stats.cores = share_of_cores();
  stats.has_workers = stats.persistent_workers = run.options.workers > 0;
  stats.is_stream = run.options.is_stream;
  stats.times_samples = run.options.times_samples;
  const engine::Diagnosis diagnosis = engine::diagnose(stats);
  stats.verdict = diagnosis.finding + remedy_for(diagnosis.cause, run);
  if (diagnosis.workers > 0) {
    stats.verdict += " Try workers(" + std::to_string(diagnosis.workers) + ").";
  }
  return stats;
}

std::ostream& operator<<(std::ostream& stream, const LoaderStats& stats) {
  return stream << engine::to_text(engine::table_of(stats)) << '\n' << stats.verdict;
}

}  // namespace ringloader
