#include "ringloader/pipeline/pipeline.hpp"

#include <algorithm>

#include "ringloader/ipc/this_process.hpp"

namespace ringloader::engine {
namespace {

using Cause = ipc::Woken::Cause;
using Kind = Pipeline::Event::Kind;

// A failure takes the place of the batch that it befell.
template <typename Step>
void attempt(Result& result, Step step) {
  if (result.status != Status::kDone || result.failure) return;
  try {
    step(result.payload);
  } catch (...) {
    result.failure = std::current_exception();
  }
}

}  // namespace

std::shared_ptr<Pipeline> Pipeline::start(Workers workers, Options options,
                                          std::shared_ptr<LoaderHistory> history) {
  auto pipeline =
      ipc::make_process_local<Pipeline>(std::move(workers), std::move(options), std::move(history));
  if (pipeline->pin_bell_) {
    const std::scoped_lock lock(pipeline->mutex_);
    pipeline->pin_thread_ =
        ipc::start_thread("ringloader-pin", [pipeline] { pipeline->run_pin_thread(); });
  }
  return pipeline;
}

Pipeline::Pipeline(Workers workers, Options options, std::shared_ptr<LoaderHistory> history)
    : options_(std::move(options)),
      history_(std::move(history)),
      workers_(std::move(workers)),
      dead_(workers_.size()),
      scheduler_(options_.scheduling) {
  if (options_.pinning) {
    pinner_.emplace(*options_.pinning, *history_->sizer(), options_.scheduling.window);
  } else {
    history_->sizer()->prepare(plain_pool(), options_.scheduling.window);
  }
  if (pinner_ || options_.scheduling.any_worker) pin_bell_.emplace();
}

void Pipeline::begin_epoch(std::uint64_t first_number, std::size_t first_worker) {
  const std::scoped_lock lock(mutex_);
  scheduler_.begin_epoch(first_number, first_worker);
  deaths_.clear();
  restarts_ = 0;
  abandoned_ = false;
}

void Pipeline::abandon_epoch() {
  const std::scoped_lock lock(mutex_);
  abandoned_ = true;
}

bool Pipeline::take_credit() {
  const std::scoped_lock lock(mutex_);
  return !closed_ && !abandoned_ && scheduler_.take_credit();
}

void Pipeline::submit(Request request) {
  const std::scoped_lock lock(mutex_);
  if (closed_) return;
  scheduler_.add(std::move(request));
  dispatch();
}

void Pipeline::dispatch() {
  while (auto assignment = scheduler_.assign()) {
    workers_[assignment->worker]->fetch(assignment->number, std::move(assignment->request),
                                        history_->sizer());
  }
}

// Pinning may take the GIL, and so may freeing what was pinned: neither happens under the lock.
void Pipeline::gather() {
  const Workers current = workers();
  for (std::size_t index = 0; index < current.size(); ++index) {
    std::vector<Result> results;
    const bool alive = current[index]->collect(results);
    for (Result& result : results) {
      if (pinner_ && !closed_) attempt(result, [&](Payload& payload) { pinner_->pin(payload); });
      const std::scoped_lock lock(mutex_);
      if (closed_) return;
      scheduler_.complete(index, std::move(result));
      dispatch();
      loop_waits_.notify(loop_bell_);
    }
    if (alive) continue;
    const std::scoped_lock lock(mutex_);
    if (closed_ || workers_[index] != current[index] || dead_[index]) continue;
    dead_[index] = true;
    if (const auto number = current[index]->loading()) ++deaths_[*number];
    loop_waits_.notify(loop_bell_);
  }
}

// Only the awaited worker rings for a batch, but any rings for its death.
Cause Pipeline::await_workers(std::optional<std::size_t> awaited, const ipc::Doorbell& bell,
                              ipc::Deadline deadline, ipc::Interruptible interruptible) {
  std::unique_lock lock(mutex_);
  const Workers current = workers_;
  const std::vector<bool> dead = dead_;
  lock.unlock();

  std::vector<ipc::Waitable> set{bell.waitable()};
  bool idle = true;
  for (std::size_t index = 0; index < current.size() && idle; ++index) {
    if (dead[index]) continue;
    set.push_back(current[index]->bell());
    if (awaited.value_or(index) == index) idle = current[index]->prepare_wait();
  }
  const Cause cause = idle ? ipc::wait_any(set, deadline, interruptible).cause : Cause::kReady;
  for (const auto& worker : current) worker->cancel_wait();
  return cause;
}

void Pipeline::run_pin_thread() {
  if (pinner_) pinner_->enter_thread();
  while (!closed_) {
    gather();
    await_workers(std::nullopt, pin_bell_.value(), ipc::kNever, ipc::Interruptible::kNo);
  }
}

Pipeline::Event Pipeline::poll() {
  if (!pin_bell_) gather();
  std::unique_lock lock(mutex_);
  if (closed_) return {Kind::kClosed};
  if (!abandoned_ && scheduler_.has_credit()) return {Kind::kCredit};
  auto delivery = scheduler_.deliver();
  if (!delivery) {
    if (scheduler_.finished()) return {Kind::kEnd};
    return {first_dead() ? Kind::kDeath : Kind::kTimeout};
  }
  dispatch();
  const bool wanted = !abandoned_;
  lock.unlock();
  if (wanted) {
    if (pinner_) attempt(delivery->result, [&](Payload& payload) { pinner_->hand_over(payload); });
    history_->record(*delivery, pinner_ ? pinner_->route() : PinRoute::kNone);
  }
  return {Kind::kBatch, std::move(*delivery)};
}

Pipeline::Event Pipeline::next(ipc::Deadline deadline, ipc::Interruptible interruptible) {
  bool has_slept = false;
  for (Cause cause = Cause::kReady;;) {
    if (pin_bell_) loop_waits_.prepare_wait();
    Event event = poll();
    if (event.kind != Kind::kTimeout || cause == Cause::kDeadline) {
      loop_waits_.cancel_wait();
      return event;
    }
    // A signal that came while this thread was awake has only set a flag for the caller to see.
    if (std::exchange(has_slept, true) && interruptible == ipc::Interruptible::kYes) {
      return {Kind::kInterrupt};
    }
    if (pin_bell_) {
      cause = ipc::wait_one(loop_bell_.waitable(), deadline, interruptible).cause;
    } else {
      std::unique_lock lock(mutex_);
      const auto awaited = scheduler_.awaited();
      lock.unlock();
      cause = await_workers(awaited, loop_bell_, deadline, interruptible);
    }
    if (cause == Cause::kInterrupt) return {Kind::kInterrupt};
  }
}

bool Pipeline::finished() const {
  const std::scoped_lock lock(mutex_);
  return scheduler_.finished() && (closed_ || abandoned_ || !scheduler_.has_credit());
}

Pipeline::Workers Pipeline::workers() const {
  const std::scoped_lock lock(mutex_);
  return workers_;
}

std::optional<std::size_t> Pipeline::first_dead() const {
  const auto dead = std::find(dead_.begin(), dead_.end(), true);
  if (dead == dead_.end()) return std::nullopt;
  return static_cast<std::size_t>(dead - dead_.begin());
}

Incident Pipeline::incident() const {
  const std::scoped_lock lock(mutex_);
  if (closed_) throw std::runtime_error("the DataLoader was closed while it waited for a batch");
  std::size_t busy = 0;
  while (busy + 1 < workers_.size() && scheduler_.unfinished(busy).empty()) ++busy;
  const std::size_t index = first_dead().value_or(scheduler_.awaited().value_or(busy));

  Incident incident{index, workers_[index]};
  const auto loading = incident.worker->loading();
  for (const Scheduler::Assignment& batch : scheduler_.unfinished(index)) {
    if (batch.number != loading) continue;
    const auto deaths = deaths_.find(batch.number);
    incident.loading = batch.request;
    incident.batch_keeps_killing = deaths != deaths_.end() && deaths->second >= kMaxDeathsPerBatch;
  }
  return incident;
}

bool Pipeline::spend_restart() {
  if (incident().batch_keeps_killing) return false;
  const std::scoped_lock lock(mutex_);
  if (restarts_ == options_.max_restarts) return false;
  ++restarts_;
  history_->record_restart();
  return true;
}

void Pipeline::replace(std::size_t index, std::shared_ptr<Worker> worker) {
  const std::scoped_lock lock(mutex_);
  if (closed_) return;
  for (Scheduler::Assignment& batch : scheduler_.unfinished(index)) {
    worker->fetch(batch.number, std::move(batch.request), history_->sizer());
  }
  workers_[index] = std::move(worker);
  dead_[index] = false;
  if (pin_bell_) pin_bell_->ring();
}

void Pipeline::close() {
  std::unique_lock lock(mutex_);
  if (closed_.exchange(true)) return;
  const Workers current = std::exchange(workers_, {});
  const Scheduler undelivered = std::exchange(scheduler_, Scheduler(options_.scheduling));
  std::thread pin_thread = std::move(pin_thread_);
  lock.unlock();

  for (const auto& worker : current) worker->abandon();
  loop_bell_.ring();
  if (!pin_bell_) return;
  pin_bell_->ring();
  // Python's garbage collector may get here on the pin thread itself.
  if (pin_thread.get_id() == std::this_thread::get_id()) {
    pin_thread.detach();
  } else {
    pin_thread.join();
  }
}

}  // namespace ringloader::engine
