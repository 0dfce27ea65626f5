#pragma once

#include <memory>

#include "bad_samples.hpp"
#include "progress.hpp"
#include "ringloader/pipeline/history.hpp"

namespace ringloader::detail {

/// What a loader keeps from epoch to epoch, with or without workers.
struct Run {
  explicit Run(Loader::Options checked) : options(std::move(checked)) {}
  Run(const Run&) = delete;

  const Loader::Options options;
  Progress progress{options.seed, options.seed_per_batch};
  BadSampleBudget budget{options};
  const std::shared_ptr<engine::LoaderHistory> history = std::make_shared<engine::LoaderHistory>();
  bool loads_ahead = false;  ///< An epoch has come with a guess.
};

/// Turns the requests of a run's progress into batches.
class Runner {
 public:
  virtual ~Runner() = default;

  /// Drops what is left of the last epoch.
  virtual void drain() {}
  virtual void begin_epoch(Loader::Sampler guess) = 0;
  virtual std::optional<Reader> next() = 0;
};

std::unique_ptr<Runner> run_on_workers(Run& run, Recipe recipe);
std::unique_ptr<Runner> run_in_the_loop(Run& run, const Recipe& recipe);

LoaderStats stats_of(const Run& run);
/// The indices that a request has, such as "[4, 5]", or the one at a place. Empty if it has none.
std::string name_samples(const engine::Request& request, std::optional<std::uint32_t> place = {});

}  // namespace ringloader::detail
