#include "ringloader/loader.hpp"

#include <iostream>
#include <sstream>

#include "crew.hpp"
#include "ringloader/pipeline/pipeline.hpp"
#include "ringloader/supervisor/seeds.hpp"
#include "serve.hpp"

namespace ringloader {
namespace {

using engine::Pipeline;
using Kind = Pipeline::Event::Kind;

const std::thread::id kMainThread = std::this_thread::get_id();

std::string samples_of(const engine::Request& request) {
  if (!request) return "";
  const engine::Payload payload = engine::unflatten(*request);
  engine::Decoder decoder(payload);
  if (payload.body.empty() || decoder.tag() != engine::Tag::kIndices) return "";
  std::string list;
  for (const std::int64_t index : decoder.indices()) {
    list += (list.empty() ? "" : ", ") + std::to_string(index);
  }
  return "[" + list + "]";
}

Loader::Options checked(Loader::Options options) {
  options.max_jobs = options.max_jobs.value_or(2 * options.workers);
  if (options.workers == 0 || options.max_jobs == 0U) {
    throw std::invalid_argument("a ringloader::Loader needs at least one worker and one job");
  }
  if (!options.warn) options.warn = [](const std::string& text) { std::cerr << text << '\n'; };
  return options;
}

}  // namespace

class Loader::State {
 public:
  State(Recipe recipe, Options options)
      : options_(checked(std::move(options))), crew_(std::move(recipe), options_) {
    start();
  }
  State(const State&) = delete;
  ~State() { stop(); }

  void begin_epoch(Sampler sampler) {
    if (!pipeline_) start();
    pipeline_->abandon_epoch();
    while (await().kind != Kind::kEnd) {
    }
    epoch_seed_.reset();
    if (options_.seed_per_batch) epoch_seed_ = engine::derive_seed(options_.seed, epochs_++);
    for (const auto& worker : workers_) worker->control(detail::request_of(epoch_seed_));
    sampler_ = std::move(sampler);
    pipeline_->begin_epoch();
    refill();
  }

  std::optional<Reader> next() {
    if (!pipeline_) throw WorkerDied(death_);
    engine::Pinner* pinner = pipeline_->pinner();
    if (pinner != nullptr) pinner->fence(std::this_thread::get_id() == kMainThread);
    Pipeline::Event event = await();
    if (event.kind == Kind::kEnd) return std::nullopt;
    refill();
    if (const auto warning = pinner != nullptr ? pinner->take_warning() : std::nullopt) {
      options_.warn(*warning);
    }
    engine::Result& result = event.delivery.result;
    if (result.failure) std::rethrow_exception(result.failure);
    Reader reader(std::move(result.payload));
    if (result.status != engine::Status::kDone) throw SourceError(reader.read<std::string>());
    return reader;
  }

  void check_origin() const {
    if (origin_.inherited()) {
      throw std::logic_error("this loader belongs to the process that forked this one");
    }
  }

 private:
  void start() {
    crew_.dismiss();
    workers_.clear();
    for (std::size_t index = 0; index < options_.workers; ++index) {
      workers_.push_back(crew_.hire(index));
    }
    const engine::Scheduler::Options scheduling{options_.workers, options_.max_jobs.value(),
                                                options_.in_order, options_.seed_per_batch};
    pipeline_ = Pipeline::start(
        workers_, {scheduling, options_.max_worker_restarts, options_.pinning}, history_);
  }

  void stop() {
    if (pipeline_) std::exchange(pipeline_, nullptr)->close();
    crew_.stop();
  }

  void refill() {
    while (pipeline_->take_credit()) {
      Writer request;
      if (!sampler_(request)) continue;
      pipeline_->submit(
          std::make_shared<const engine::Bytes>(engine::flatten(request.encoder().finish())));
    }
  }

  // Returns kBatch or kEnd.
  Pipeline::Event await() {
    const auto deadline = options_.timeout ? ipc::Clock::now() + *options_.timeout : ipc::kNever;
    for (;;) {
      Pipeline::Event event = pipeline_->next(deadline);
      if (event.kind == Kind::kCredit) {
        refill();
      } else if (event.kind == Kind::kDeath) {
        replace_or_throw();
      } else if (event.kind == Kind::kTimeout) {
        const engine::Incident incident = pipeline_->incident();
        std::ostringstream seconds;
        seconds << std::chrono::duration<double>(options_.timeout.value()).count();
        throw TimedOut(describe_timeout(incident, seconds.str(), samples_of(incident.loading)));
      } else {
        return event;
      }
    }
  }

  void replace_or_throw() {
    const engine::Incident incident = pipeline_->incident();
    death_ = describe_death(incident, crew_.reap(incident.index), samples_of(incident.loading));
    try {
      if (!pipeline_->spend_restart()) throw WorkerDied(death_);
      options_.warn(death_ + " A new worker redoes its batches.");
      const auto& successor = workers_[incident.index] = crew_.hire(incident.index);
      successor->control(detail::request_of(epoch_seed_));
      pipeline_->replace(incident.index, successor);
    } catch (...) {
      stop();
      throw;
    }
  }

  ipc::Origin origin_;
  const Options options_;
  detail::Crew crew_;
  std::vector<std::shared_ptr<engine::Worker>> workers_;
  std::shared_ptr<engine::LoaderHistory> history_ = std::make_shared<engine::LoaderHistory>();
  std::shared_ptr<Pipeline> pipeline_;  // Null after a death.
  Sampler sampler_;
  std::uint64_t epochs_ = 0;
  detail::EpochSeed epoch_seed_;
  std::string death_;
};

Loader::Loader(Recipe recipe, Options options)
    : state_(ipc::make_process_local<State>(std::move(recipe), std::move(options))) {}

void Loader::begin_epoch(Sampler sampler) {
  state_->check_origin();
  state_->begin_epoch(std::move(sampler));
}

std::optional<Reader> Loader::next() {
  state_->check_origin();
  return state_->next();
}

}  // namespace ringloader
