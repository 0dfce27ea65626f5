#include "ringloader/loader.hpp"

#include <iostream>

#include "ringloader/cache/checksum.hpp"
#include "ringloader/ipc/fork.hpp"
#include "runner.hpp"

namespace ringloader {
namespace {

Loader::Options checked(Loader::Options options) {
  options.max_jobs = options.max_jobs.value_or(2 * options.workers);
  if (options.workers > 0 && options.max_jobs == 0U) {
    throw std::invalid_argument("a ringloader::Loader with workers needs at least one job");
  }
  if (!options.warn) options.warn = [](const std::string& text) { std::cerr << text << '\n'; };
  return options;
}

}  // namespace

class Loader::State {
 public:
  State(Recipe recipe, Options options)
      : run(checked(std::move(options))),
        runner(run.options.workers > 0 ? detail::run_on_workers(run, std::move(recipe))
                                       : detail::run_in_the_loop(run, recipe)) {}

  void check_origin() const {
    if (origin_.inherited()) {
      throw std::logic_error("this loader belongs to the process that forked this one");
    }
  }

  detail::Run run;
  std::unique_ptr<detail::Runner> runner;  // Null once the workers have been joined.

 private:
  ipc::Origin origin_;
};

Loader::Loader(Recipe recipe, Options options)
    : state_(ipc::make_process_local<State>(std::move(recipe), std::move(options))) {}

void Loader::begin_epoch(Sampler sampler, const std::function<void()>& reset, Sampler guess) {
  detail::Run& run = state_->run;
  if (run.options.workers > 0) state_->check_origin();
  if (!state_->runner) throw std::logic_error("this loader's workers have been joined");
  if (guess && !run.options.seed_per_batch) {
    throw std::invalid_argument("a guess at the next epoch needs seed_per_batch");
  }
  const auto start = ipc::Clock::now();
  if (!run.progress.is_resuming()) run.progress.end_epoch();
  state_->runner->drain();
  run.progress.begin_epoch(std::move(sampler), reset);
  run.budget.begin_epoch();
  run.loads_ahead = run.loads_ahead || guess != nullptr;
  state_->runner->begin_epoch(std::move(guess));
  run.history->record_epoch(ipc::Clock::now() - start, run.options.workers);
}

std::optional<Reader> Loader::next() {
  detail::Progress& progress = state_->run.progress;
  if (state_->run.options.workers > 0) state_->check_origin();
  if (progress.is_resuming()) {
    throw std::logic_error("a state has been loaded, so the epoch has to begin again");
  }
  if (!state_->runner || !progress.in_epoch()) return std::nullopt;
  std::optional<Reader> batch = state_->runner->next();
  if (!batch) progress.end_epoch();
  return batch;
}

void Loader::join() {
  if (state_->run.options.workers == 0) return;
  state_->check_origin();
  state_->runner.reset();
}

LoaderStats Loader::stats() const {
  return detail::stats_of(state_->run);
}

LoaderPosition Loader::position() const {
  return state_->run.progress.position();
}

void Loader::resume(LoaderPosition position) {
  state_->run.progress.resume(std::move(position));
}

bool Loader::replay(const Sampler& sampler, const LoaderPosition& position) {
  std::uint64_t checksum = 0;
  for (std::uint64_t number = 0; number < position.requests; ++number) {
    const engine::Request request = detail::request_from(sampler);
    if (!request) return false;
    checksum = engine::checksum(*request, checksum);
  }
  return checksum == position.checksum;
}

}  // namespace ringloader
