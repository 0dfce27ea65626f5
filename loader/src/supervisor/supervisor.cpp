#include "ringloader/supervisor/supervisor.hpp"

#include <algorithm>

namespace ringloader::engine {

namespace {

using Event = Supervisor::Event;
using Kind = Event::Kind;

// How long the end of an epoch waits for all workers to close their files.
constexpr std::chrono::seconds kReleaseTimeout{1};

Request request_for(const std::vector<Request>& requests, std::size_t index) {
  return requests.empty() ? nullptr : requests.at(index);
}

}  // namespace

Supervisor::Supervisor(Options options, std::shared_ptr<SeedPlan> seeds,
                       std::shared_ptr<LoaderHistory> history)
    : options_(options),
      seeds_(std::move(seeds)),
      history_(std::move(history)),
      handed_over_(options.workers),
      question_tasks_(options.workers) {}

Supervisor::~Supervisor() {
  end({Kind::kClosed}, /*keep=*/!options_.persistent);
  await_release({options_.waiting.block, nullptr});
}

void Supervisor::start(FrontEnd& front_end) {
  const std::uint64_t drawn = options_.base_seed;
  base_seeds_.assign(options_.workers, base_seeds_.empty() ? drawn : seeds_->renew(drawn));
  try {
    for (std::size_t index = 0; index < options_.workers; ++index) {
      workers_.push_back(front_end.launcher().launch(index));
    }
    for (std::size_t index = 0; index < options_.workers; ++index) send_start(front_end, index);
    reconfigure(front_end);
  } catch (...) {
    close(Kind::kClosed);
    throw;
  }
  epoch_ = {};
  sampling_ = {};
  question_ = BeginEpoch{};
  running_ = true;
}

void Supervisor::send_start(FrontEnd& front_end, std::size_t index) {
  Request setup = front_end.launcher().setup(index, handed_over_[index]);
  workers_.at(index)->control(Start{index, options_.workers, base_seeds_[index]}, std::move(setup));
}

void Supervisor::reconfigure(FrontEnd& front_end) {
  drop_guess();
  const auto old = std::exchange(pipeline_, nullptr);
  try {
    if (old) options_.waiting.block([&] { old->close(); });
    pipeline_ = Pipeline::start(workers_, front_end.pipeline_options(), history_);
  } catch (...) {
    close(Kind::kClosed);
    throw;
  }
}

ipc::Deadline Supervisor::deadline() const {
  if (!epoch_.timeout) return ipc::kNever;
  const std::chrono::duration<double> timeout(*epoch_.timeout);
  return ipc::Clock::now() + std::chrono::duration_cast<ipc::Clock::duration>(timeout);
}

// The front end's code may close the supervisor at any call, and so may another thread.
template <typename Step>
Event Supervisor::run_until(FrontEnd& front_end, ipc::Deadline deadline, bool any_worker,
                            Step step) {
  for (bool late = false; running_;) {
    const std::shared_ptr<Pipeline> pipeline = pipeline_;
    pipeline->collect();
    if (const auto index = death_ ? std::nullopt : pipeline->take_death()) death_ = Death{*index};
    if (death_) {
      handle_death(front_end);
    } else if (std::optional<Event> event = step(*pipeline)) {
      return std::move(*event);
    } else if (running_ && late) {
      const std::size_t index = pipeline->awaited();
      const Incident incident{index, workers_[index], pipeline->loading(index)};
      const std::string samples = incident.loading ? front_end.describe(incident.loading) : "";
      return {
          Kind::kTimeout, {index}, describe_timeout(incident, epoch_.timeout.value_or(0), samples)};
    } else if (running_) {
      const auto sleep = [&](auto... limits) { return pipeline->wait(any_worker, limits...); };
      late = options_.waiting.once(deadline, sleep) == ipc::Woken::Cause::kDeadline;
    }
  }
  return outcome_;
}

void Supervisor::handle_death(FrontEnd& front_end) {
  const std::size_t index = death_.value().worker;
  if (!death_->warning) judge_death(front_end, index);
  if (!death_) return;
  const std::string warning = death_->warning.value();
  replace(front_end, index);
  death_.reset();
  if (!warning.empty()) front_end.warn(warning);
}

void Supervisor::judge_death(FrontEnd& front_end, std::size_t index) {
  Incident incident{index, workers_[index], pipeline_->loading(index)};
  const Lifecycle::Exit exit = incident.worker->lifecycle().exit();
  if (exit == Lifecycle::Exit::kFinished) return death_.reset();
  const int code = front_end.launcher().reap(index);
  const std::string samples = incident.loading ? front_end.describe(incident.loading) : "";
  if (!death_) return;
  if (exit == Lifecycle::Exit::kNeedsRestart) {
    death_->warning.emplace();
    return;
  }

  incident.batch_keeps_killing =
      incident.loading && ++deaths_[incident.loading] >= kMaxDeathsPerBatch;
  const std::string message = describe_death(incident, code, samples);
  // One that exits by itself before it has joined cannot import the program, nor could another.
  const bool curable = (incident.worker->joined() || code < 0) && !incident.batch_keeps_killing;
  if (!curable || restarts_ >= epoch_.max_restarts) {
    return end({Kind::kDeath, {index}, message}, /*keep=*/false);
  }
  ++restarts_;
  history_->record_restart();
  base_seeds_[index] = seeds_->renew(options_.base_seed);
  handed_over_[index].reset();
  death_->warning = message + " A new worker redoes its batches.";
}

void Supervisor::replace(FrontEnd& front_end, std::size_t index) {
  drop_guess();
  workers_[index]->stop(ipc::Clock::now());  // An earlier attempt may have got this far.
  const std::shared_ptr<Worker> worker = front_end.launcher().launch(index);
  if (!running_) return worker->stop(ipc::Clock::now());
  workers_[index] = worker;
  send_start(front_end, index);
  question_tasks_[index] =
      worker->control(BeginEpoch{epoch_.seeds}, request_for(epoch_.arguments, index));
  pipeline_->replace(index, worker);
  if (!std::holds_alternative<BeginEpoch>(question_)) send_question(index);
  if (sampling_.released) worker->release(options_.reusable);
}

void Supervisor::broadcast(const Message& message, std::vector<Request> requests) {
  question_ = message;
  question_requests_ = std::move(requests);
  answers_.assign(options_.workers, std::nullopt);
  for (std::size_t index = 0; index < workers_.size(); ++index) send_question(index);
}

void Supervisor::send_question(std::size_t index) {
  question_tasks_[index] =
      workers_.at(index)->control(question_, request_for(question_requests_, index));
}

Event Supervisor::gather_answers(FrontEnd& front_end, ipc::Deadline deadline) {
  return run_until(front_end, deadline, /*any_worker=*/true, [&](Pipeline& pipeline) {
    bool all = true;
    for (std::size_t index = 0; index < answers_.size(); ++index) {
      if (!answers_[index]) answers_[index] = pipeline.take_answer(index, question_tasks_[index]);
      all = all && answers_[index].has_value();
    }
    return all ? std::optional(Event{}) : std::nullopt;
  });
}

// Workers that have been released cannot serve another epoch.
bool Supervisor::leave_epoch() {
  in_epoch_ = false;
  const auto released = [](const auto& worker) { return worker->lifecycle().release_was_sent(); };
  if (std::ranges::any_of(workers_, released)) end({Kind::kClosed}, /*keep=*/true);
  return running_;
}

Event Supervisor::drain(FrontEnd& front_end) {
  if (!leave_epoch()) return {};
  restarts_ = 0;
  for (;;) {  // The time-out is for each batch.
    Event event = run_until(front_end, deadline(), /*any_worker=*/false, [](Pipeline& pipeline) {
      if (pipeline.deliver(/*wanted=*/false)) return std::optional(Event{Kind::kEnd});
      return pipeline.progress().in_flight == 0 ? std::optional(Event{}) : std::nullopt;
    });
    if (event.kind != Kind::kEnd || !running_) return event;
  }
}

Event Supervisor::hand_over(FrontEnd& front_end) {
  if (!leave_epoch()) return {};
  drop_guess();
  broadcast(HandOver{});
  const auto under_way = [&] {
    std::vector<Request> requests(workers_.size());
    for (std::size_t index = 0; index < requests.size(); ++index) {
      requests[index] = pipeline_->loading(index);
    }
    return requests;
  };
  for (bool slow_but_moving = true; slow_but_moving;) {
    const std::vector<Request> before = under_way();
    const Event event =
        gather_answers(front_end, std::min(deadline(), ipc::Clock::now() + kGracePeriod));
    slow_but_moving = event.kind == Kind::kTimeout && under_way() != before;
  }
  if (!running_) return outcome_;
  for (std::size_t index = 0; index < workers_.size(); ++index) {
    if (!answers_[index]) workers_[index]->stop(ipc::Clock::now() + kStopTimeout);
  }
  end({Kind::kClosed}, /*keep=*/true);
  handed_over_ = answers_;
  return {};
}

std::optional<bool> Supervisor::begin_epoch(FrontEnd& front_end, Epoch epoch) {
  if (!running_) return std::nullopt;
  const std::shared_ptr<Pipeline> pipeline = pipeline_;
  std::vector<Request> drawn;
  std::optional<bool> guessed_right;
  if (!sampling_.guessed.empty()) {
    guessed_right = check_guess(front_end, epoch, drawn);
    history_->record_guess(*guessed_right);
  }
  if (guessed_right.value_or(false)) {
    pipeline->adopt_ahead();
    drawn.clear();
  } else {
    drop_guess();
    pipeline->begin_epoch(epoch.first_number, epoch.first_worker);
  }
  epoch_ = std::move(epoch);
  sampling_ = {};
  restarts_ = 0;
  deaths_.clear();
  in_epoch_ = true;
  finished_ = false;
  broadcast(BeginEpoch{epoch_.seeds}, epoch_.arguments);
  for (Request& request : drawn) {
    pipeline->take_credit();
    submit(std::move(request));
  }
  refill(front_end);
  release_finished_workers();
  return guessed_right;
}

// Advances the sampler for as long as it agrees with the guess.
bool Supervisor::check_guess(FrontEnd& front_end, const Epoch& epoch, std::vector<Request>& drawn) {
  if (epoch.first_number != 0 || epoch.seeds != epoch_.load_ahead.value().seeds) return false;
  return std::ranges::all_of(std::vector(sampling_.guessed), [&](const Request& guess) {
    const Request& request = drawn.emplace_back(front_end.next_request());
    return request && front_end.is_same(request, guess);
  });
}

void Supervisor::drop_guess() {
  sampling_.guessing = false;
  if (!running_ || std::exchange(sampling_.guessed, {}).empty()) return;
  pipeline_->drop_ahead();
  // Cancelling takes with it every earlier batch.
  const bool may_cancel = pipeline_->progress().in_flight == 0;
  for (const auto& worker : workers_) {
    if (may_cancel) worker->abandon();
    worker->control(Rewind{});
  }
}

// A signal that is still pending would have its handler raise inside the sampler, and so end it.
void Supervisor::refill(FrontEnd& front_end) {
  for (;;) {
    if (options_.waiting.check_signals != nullptr) options_.waiting.check_signals();
    if (!running_ || !pipeline_->take_credit()) return;
    submit(front_end.next_request());
  }
}

void Supervisor::submit(Request request) {
  if (!request) {
    ++sampling_.spare_credits;
  } else if (running_) {
    if (!sampling_.guessed.empty()) drop_guess();  // The sampler had not ended after all.
    pipeline_->submit(std::move(request));
  }
}

// Each worker then closes its files as soon as its last batch is done.
void Supervisor::release_finished_workers() {
  if (options_.persistent || !running_ || sampling_.released || sampling_.spare_credits == 0 ||
      !epoch_.sampler_ends_for_good || !pipeline_->progress().all_assigned) {
    return;
  }
  sampling_.released = true;
  for (const auto& worker : workers_) worker->release(options_.reusable);
}

// The credits that this epoch has no use for go to the next, so no more is in flight than ever.
void Supervisor::load_ahead(FrontEnd& front_end) {
  while (epoch_.load_ahead && sampling_.guessing && running_ &&
         sampling_.guessed.size() < sampling_.spare_credits && pipeline_->progress().all_assigned) {
    const Request guess = front_end.guess_request();
    sampling_.guessing = guess != nullptr && running_;
    if (!sampling_.guessing) return;
    for (const auto& worker : sampling_.guessed.empty() ? workers_ : Workers()) {
      worker->control(*epoch_.load_ahead);
    }
    sampling_.guessed.push_back(guess);
    pipeline_->submit_ahead(guess);
  }
}

Event Supervisor::next(FrontEnd& front_end) {
  if (running_ && !in_epoch_) return {Kind::kClosed};
  Event event = run_until(front_end, deadline(), /*any_worker=*/false, [&](Pipeline& pipeline) {
    if (pipeline.progress().has_credit) refill(front_end);
    if (auto delivery = pipeline.deliver(/*wanted=*/true)) {
      return std::optional(Event{Kind::kReady, std::move(*delivery)});
    }
    if (pipeline.progress().in_flight == 0) advance(front_end);
    return finished_ && running_ ? std::optional(Event{Kind::kEnd}) : std::nullopt;
  });
  if (event.kind == Kind::kEnd) await_release(options_.waiting);
  if (event.kind == Kind::kReady && event.delivery.result.status == Status::kExhausted &&
      running_ && !options_.persistent) {
    workers_[event.delivery.worker]->release(options_.reusable);
  }
  return event;
}

std::optional<Scheduler::Delivery> Supervisor::take_ready() {
  if (!running_ || !in_epoch_ || death_) return std::nullopt;
  pipeline_->collect();
  return pipeline_->deliver(/*wanted=*/true);
}

void Supervisor::advance(FrontEnd& front_end) {
  if (!in_epoch_) return;
  refill(front_end);
  release_finished_workers();
  load_ahead(front_end);
  if (!running_ || finished_ || pipeline_->progress().in_flight > 0) return;
  finished_ = true;
  pipeline_->rest();
  if (options_.persistent) return;
  for (const auto& worker : workers_) closing_[worker] = worker->lifecycle().job();
  end({Kind::kEnd}, /*keep=*/true);
}

void Supervisor::end(Event outcome, bool keep) {
  if (!running_ && workers_.empty()) return;
  running_ = in_epoch_ = false;
  death_.reset();
  outcome_ = std::move(outcome);
  handed_over_.assign(options_.workers, std::nullopt);
  const ipc::Deadline deadline = ipc::Clock::now() + kGracePeriod;
  for (const auto& worker : std::exchange(workers_, {})) {
    keep&& options_.reusable ? worker->park() : worker->stop(deadline);
  }
  if (const auto pipeline = pipeline_) options_.waiting.block([&] { pipeline->close(); });
}

void Supervisor::await_release(const Waiting& waiting) {
  const ipc::Deadline deadline = ipc::Clock::now() + kReleaseTimeout;
  for (const auto& closing : std::exchange(closing_, {})) {
    waiting.until(deadline, [&](auto... limits) {
      return closing.first->await_release(closing.second, limits...);
    });
  }
}

std::shared_ptr<Pinner> Supervisor::pinner() const {
  Pinner* pinner = pipeline_ ? pipeline_->pinner() : nullptr;
  return pinner != nullptr ? std::shared_ptr<Pinner>(pipeline_, pinner) : nullptr;
}

}  // namespace ringloader::engine
