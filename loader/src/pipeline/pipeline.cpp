#include "ringloader/pipeline/pipeline.hpp"

#include <algorithm>
#include <array>

#include "ringloader/ipc/this_process.hpp"

namespace ringloader::engine {

namespace {

using WakeCause = ipc::Woken::Cause;

// A worker may serve several pipelines in turn, so no two epochs of a process share an id.
constinit std::atomic<std::uint64_t> last_epoch_id{0};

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

std::future<void> start_natively(std::function<void()> body) {
  const auto ended = std::make_shared<std::promise<void>>();
  std::future<void> result = ended->get_future();
  ipc::start_thread("ringloader-pin", [ended, body = std::move(body)]() mutable {
    std::exchange(body, nullptr)();
    ended->set_value();
  }).detach();
  return result;
}

}  // namespace

std::shared_ptr<Pipeline> Pipeline::start(Workers workers, Options options,
                                          std::shared_ptr<LoaderHistory> history) {
  auto pipeline =
      ipc::make_process_local<Pipeline>(std::move(workers), std::move(options), std::move(history));
  if (pipeline->pin_bell_) {
    const auto& pinning = pipeline->options_.pinning;
    const auto start = pinning && pinning->start_thread ? pinning->start_thread : start_natively;
    pipeline->pin_thread_ended_ = start([pipeline] { pipeline->run_pin_thread(); });
  }
  return pipeline;
}

Pipeline::Pipeline(Workers workers, Options options, std::shared_ptr<LoaderHistory> history)
    : options_(std::move(options)),
      history_(std::move(history)),
      workers_(std::move(workers)),
      dead_(workers_.size()),
      answers_(workers_.size()),
      current_{0, Scheduler(options_.scheduling)} {
  if (options_.pinning) {
    pinner_.emplace(*options_.pinning, *history_->sizer(), options_.scheduling.window);
  } else {
    history_->sizer()->prepare(plain_pool(), options_.scheduling.window);
  }
  if (pinner_ || options_.scheduling.any_worker) pin_bell_.emplace();
  for (const auto& worker : workers_) worker->report_death_to(loop_bell_);
}

Pipeline::Epoch Pipeline::new_epoch(std::uint64_t first_number, std::size_t first_worker) {
  Epoch epoch{++last_epoch_id, Scheduler(options_.scheduling)};
  epoch.scheduler.begin_epoch(first_number, first_worker);
  return epoch;
}

void Pipeline::begin_epoch(std::uint64_t first_number, std::size_t first_worker) {
  const std::scoped_lock lock(mutex_);
  if (!closed_) current_ = new_epoch(first_number, first_worker);
  wake();
}

void Pipeline::wake() {
  if (!closed_ && !in_epoch_.exchange(true)) history_->sizer()->begin_epoch();
}

void Pipeline::rest() {
  if (!in_epoch_.exchange(false)) return;
  history_->sizer()->rest();
  const std::scoped_lock lock(mutex_);
  for (const auto& worker : workers_) worker->rest();
}

bool Pipeline::take_credit() {
  const std::scoped_lock lock(mutex_);
  return current_.scheduler.take_credit();
}

void Pipeline::submit(Request request) {
  const std::scoped_lock lock(mutex_);
  current_.scheduler.add(std::move(request));
  dispatch(current_);
}

void Pipeline::submit_ahead(Request request) {
  const std::scoped_lock lock(mutex_);
  if (closed_) return;
  if (!ahead_) ahead_ = new_epoch(0, 0);
  ahead_->scheduler.take_credit();
  ahead_->scheduler.add(std::move(request));
  dispatch(*ahead_);
}

void Pipeline::adopt_ahead() {
  const std::scoped_lock lock(mutex_);
  if (ahead_) current_ = *std::exchange(ahead_, std::nullopt);
  wake();
}

void Pipeline::drop_ahead() {
  std::optional<Epoch> dropped;
  const std::scoped_lock lock(mutex_);
  dropped.swap(ahead_);
}

void Pipeline::dispatch(Epoch& epoch) {
  while (auto assignment = epoch.scheduler.assign()) {
    workers_[assignment->worker]->fetch({epoch.id, assignment->number},
                                        std::move(assignment->request), history_->sizer());
  }
}

// Pinning may take the GIL, and so may freeing what was pinned: neither happens under the lock.
void Pipeline::gather() {
  std::unique_lock lock(mutex_);
  const Workers workers = workers_;
  lock.unlock();
  for (std::size_t index = 0; index < workers.size(); ++index) gather_from(index, workers[index]);
}

void Pipeline::gather_from(std::size_t index, const std::shared_ptr<Worker>& worker) {
  std::vector<Result> results;
  const bool alive = worker->collect(results);
  for (Result& result : results) accept(index, result);
  if (alive) return;
  const std::scoped_lock lock(mutex_);
  if (closed_ || workers_[index] != worker || dead_[index]) return;
  dead_[index] = true;
  new_deaths_.push_back(index);
  notify_loop();
}

void Pipeline::accept(std::size_t index, Result& result) {
  if (pinner_ && result.batch && !closed_) {
    attempt(result, [&](Payload& payload) { pinner_->pin(payload); });
  }
  const std::scoped_lock lock(mutex_);
  if (!result.batch) {
    answers_[index] = std::move(result);
  } else {
    const std::uint64_t id = result.batch->epoch;
    Epoch& epoch = ahead_ && ahead_->id == id ? *ahead_ : current_;
    if (epoch.id != id) return;
    epoch.scheduler.complete(index, std::move(result));
    dispatch(epoch);
  }
  notify_loop();
}

void Pipeline::notify_loop() {
  has_news_ = true;
  loop_waits_.notify(*loop_bell_);
}

WakeCause Pipeline::await_workers(const ipc::Doorbell& bell, ipc::Deadline deadline,
                                  ipc::Interruptible interruptible) {
  std::unique_lock lock(mutex_);
  const Workers current = workers_;
  const std::vector<bool> dead = dead_;
  lock.unlock();

  std::vector<ipc::Waitable> set{bell.waitable()};
  bool idle = true;
  for (std::size_t index = 0; index < current.size() && idle; ++index) {
    if (dead[index]) continue;
    set.push_back(current[index]->bell());
    idle = current[index]->prepare_wait();
  }
  const WakeCause cause =
      idle ? ipc::wait_any(set, deadline, interruptible).cause : WakeCause::kReady;
  for (const auto& worker : current) worker->cancel_wait();
  return cause;
}

void Pipeline::run_pin_thread() noexcept {
  pin_thread_ = std::this_thread::get_id();
  if (pinner_) pinner_->enter_thread();
  while (!closed_) {
    gather();
    await_workers(pin_bell_.value(), ipc::kNever, ipc::Interruptible::kNo);
  }
}

void Pipeline::collect() {
  if (!pin_bell_) {
    const std::uint64_t deaths = Worker::deaths();
    const bool any_died = deaths_seen_.exchange(deaths) != deaths;
    std::unique_lock lock(mutex_);
    const auto index = current_.scheduler.awaited();
    const bool all = gather_all_.exchange(false) || any_died || !index;
    const std::shared_ptr<Worker> worker = all ? nullptr : workers_[*index];
    lock.unlock();
    all ? gather() : gather_from(*index, worker);
  }
  has_news_ = false;
}

std::optional<Scheduler::Delivery> Pipeline::deliver(bool wanted) {
  std::unique_lock lock(mutex_);
  auto delivery = current_.scheduler.deliver();
  if (delivery) dispatch(current_);
  lock.unlock();
  if (delivery && wanted) {
    if (pinner_) attempt(delivery->result, [&](Payload& payload) { pinner_->hand_over(payload); });
    history_->record(*delivery, pinner_ ? pinner_->route() : PinRoute::kNone);
  }
  return delivery;
}

std::optional<Result> Pipeline::take_answer(std::size_t worker, std::uint64_t task) {
  const std::scoped_lock lock(mutex_);
  std::optional<Result>& answer = answers_[worker];
  return answer && answer->task == task ? std::exchange(answer, std::nullopt) : std::nullopt;
}

std::optional<std::size_t> Pipeline::take_death() {
  const std::scoped_lock lock(mutex_);
  if (new_deaths_.empty()) return std::nullopt;
  const std::size_t index = new_deaths_.front();
  new_deaths_.erase(new_deaths_.begin());
  return index;
}

WakeCause Pipeline::wait(bool any, ipc::Deadline deadline, ipc::Interruptible interruptible) {
  if (pin_bell_) {
    loop_waits_.prepare_wait();
    const WakeCause cause =
        has_news_ || closed_ ? WakeCause::kReady
                             : ipc::wait_one(loop_bell_->waitable(), deadline, interruptible).cause;
    loop_waits_.cancel_wait();
    return cause;
  }
  std::unique_lock lock(mutex_);
  const auto awaited = any ? std::nullopt : current_.scheduler.awaited();
  const std::shared_ptr<Worker> worker = awaited && !dead_[*awaited] ? workers_[*awaited] : nullptr;
  lock.unlock();
  if (!worker) {
    gather_all_ = true;
    return await_workers(*loop_bell_, deadline, interruptible);
  }
  const std::array set{loop_bell_->waitable(), worker->bell()};
  const WakeCause cause = worker->prepare_wait() ? ipc::wait_any(set, deadline, interruptible).cause
                                                 : WakeCause::kReady;
  worker->cancel_wait();
  return cause;
}

Pipeline::Progress Pipeline::progress() const {
  const std::scoped_lock lock(mutex_);
  const Scheduler& scheduler = current_.scheduler;
  return {scheduler.in_flight(), scheduler.all_assigned(), scheduler.has_credit()};
}

std::size_t Pipeline::awaited() const {
  const std::scoped_lock lock(mutex_);
  std::size_t busy = 0;
  while (busy + 1 < workers_.size() && current_.scheduler.unfinished(busy).empty()) ++busy;
  return current_.scheduler.awaited().value_or(busy);
}

Request Pipeline::loading(std::size_t index) const {
  const std::scoped_lock lock(mutex_);
  const std::optional<Fetch> fetch = closed_ ? std::nullopt : workers_[index]->loading();
  if (!fetch) return nullptr;
  const Epoch& epoch = ahead_ && ahead_->id == fetch->epoch ? *ahead_ : current_;
  for (const Scheduler::Assignment& batch : epoch.scheduler.unfinished(index)) {
    if (epoch.id == fetch->epoch && batch.number == fetch->number) return batch.request;
  }
  return nullptr;
}

void Pipeline::replace(std::size_t index, std::shared_ptr<Worker> worker) {
  const std::scoped_lock lock(mutex_);
  if (closed_) return;
  for (Scheduler::Assignment& batch : current_.scheduler.unfinished(index)) {
    worker->fetch({current_.id, batch.number}, std::move(batch.request), history_->sizer());
  }
  worker->report_death_to(loop_bell_);
  gather_all_ = true;
  workers_[index] = std::move(worker);
  dead_[index] = false;
  answers_[index].reset();
  if (pin_bell_) pin_bell_->ring();
}

void Pipeline::close() {
  rest();
  drop_ahead();
  std::unique_lock lock(mutex_);
  if (closed_.exchange(true)) return;
  workers_.clear();
  new_deaths_.clear();
  const Epoch undelivered = std::exchange(current_, {0, Scheduler(options_.scheduling)});
  lock.unlock();

  loop_bell_->ring();
  if (!pin_bell_) return;
  pin_bell_->ring();
  // Python's garbage collector may get here on the pin thread itself.
  if (pin_thread_ != std::this_thread::get_id()) pin_thread_ended_.wait();
}

}  // namespace ringloader::engine
