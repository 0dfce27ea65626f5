#include "ringloader/workers/parent/worker.hpp"

#include <algorithm>
#include <iterator>
#include <system_error>

#include "ringloader/workers/parent/monitor.hpp"

namespace ringloader::engine {
namespace {

using namespace std::chrono_literals;
using WakeCause = ipc::Woken::Cause;

constexpr auto kTerminateLead = 200ms;
constexpr auto kStackTimeout = 200ms;

constinit std::atomic<std::uint64_t> death_count{0};

}  // namespace

void Worker::started(ipc::ProcessId id) {
  WorkerMonitor& monitor = WorkerMonitor::instance();
  link_.connect(id, monitor.bell());
  monitor.adopt(shared_from_this());
}

void Worker::fetch(Fetch batch, Request request, std::shared_ptr<SlotSizer> sizer) {
  post(batch, std::move(request), std::move(sizer));
}

std::uint64_t Worker::control(const Message& message, Request request) {
  if (!request) request = std::make_shared<const Bytes>(flatten({}));
  return post(message, std::move(request), std::make_shared<SlotSizer>());
}

std::uint64_t Worker::post(const Message& message, Request request,
                           std::shared_ptr<SlotSizer> sizer) {
  const std::scoped_lock lock(mutex_);
  lifecycle_.sent(message);
  PendingTask pending{++last_id_, lifecycle_.job(), message, std::move(request), std::move(sizer)};
  if (dead_) return last_id_;
  if (!is_fetch(message) && backlog_.empty() && lent_.size() < kMaxLent) {
    send(pending);  // The caller has to hear of a failure: no batch stands in its place.
  } else {
    backlog_.push_back(std::move(pending));
    send_backlog();
    if (!backlog_.empty()) pump();  // Answers that came before the flag rang no bell.
  }
  return last_id_;
}

std::uint64_t Worker::share(const ipc::Segment& segment) {
  const std::scoped_lock lock(mutex_);
  return link_.send(segment);
}

void Worker::send_backlog() {
  for (; !backlog_.empty() && lent_.size() < kMaxLent; backlog_.pop_front()) {
    PendingTask& pending = backlog_.front();
    try {
      send(pending);
    } catch (const std::system_error&) {
      if (!is_fetch(pending.message)) link_.process().kill();
      store(pending, {.failure = std::current_exception()});
      link_.parent_bell().ring();
    }
  }
  std::atomic<std::uint32_t>& flag = link_.control_block().backlog;
  if ((flag.load() == 0) != backlog_.empty()) flag.store(backlog_.empty() ? 0 : 1);
}

void Worker::send(PendingTask& pending) {
  const Bytes& request = *pending.request;
  pending.leases = pending.sizer->lend(request.size());
  Task task{pending.id, pending.message, request.size(), {}};
  for (std::size_t index = 0; index < pending.leases.size(); ++index) {
    link_.share_chunk(pending.leases[index].chunk());
    task.slot.at(index) = pending.leases[index].extent();
  }
  std::memcpy(pending.leases.front().data(), request.data(), request.size());
  lent_.push_back(std::move(pending));
  if (!link_.control_block().tasks.push(task))
    link_.process().kill();  // The control block has been scribbled on.
  link_.notify_worker();
}

void Worker::pump() {
  if (dead_) return;
  for (std::size_t count = 0; count <= 2 * kMaxLent; ++count) {
    const std::optional<Reply> reply = link_.control_block().replies.pop();
    if (!reply) break;
    if (lent_.empty() || reply->task != lent_.front().id) {
      return link_.process().kill();  // As above. Its slots are safe to free once it is dead.
    }
    PendingTask& pending = lent_.front();
    if (reply->status == Status::kNeedsRoom) {
      grant(pending, reply->manifest.size);
    } else {
      store(pending, read_reply(pending, *reply));
      lent_.pop_front();
    }
  }
  send_backlog();
}

void Worker::grant(PendingTask& pending, std::uint64_t size) {
  Extent granted;
  try {
    Lease piece = pending.sizer->extend(pending.leases, size);
    link_.share_chunk(piece.chunk());
    granted = piece.extent();
    pending.leases.push_back(std::move(piece));
  } catch (const std::system_error&) {
    if (!pending.refusal) pending.refusal = std::current_exception();
  }
  link_.control_block().grants.push(granted);
  link_.notify_worker();
}

Result Worker::read_reply(PendingTask& pending, const Reply& reply) {
  Result result{.status = reply.status, .timing = reply.timing};
  try {
    if (reply.status > Status::kNoRoom) throw CorruptBatch("its status is unknown");
    if (reply.status == Status::kNoRoom) {
      throw std::system_error(reply.os_error, std::system_category(),
                              "a ringloader worker could not map " +
                                  std::to_string(reply.manifest.size) + " bytes of shared memory");
    }
    if (reply.status == Status::kSkipped && reply.manifest.size == 0) return result;
    result.payload = unpack(pending.leases, reply.manifest, kept_, link_.handle_queue());
    if (reply.status == Status::kDone) pending.sizer->learn(result.payload);
  } catch (const std::exception&) {
    result.failure = std::current_exception();
    if (reply.status != Status::kNoRoom || reply.holds_slot != 0) {
      // Which parts the worker still refers to is not known, so it keeps all until it dies.
      for (Lease& piece : pending.leases) kept_.emplace(piece.extent(), std::move(piece));
    }
  }
  // The OS's own reason says more than the worker's word that it got no room.
  if (pending.refusal && (result.failure || reply.status != Status::kDone)) {
    result.failure = pending.refusal;
  }
  return result;
}

void Worker::store(const PendingTask& pending, Result result) {
  result.task = pending.id;
  if (const auto* batch = std::get_if<Fetch>(&pending.message)) {
    result.batch = *batch;
  } else {
    lifecycle_.answered(pending.message, pending.job, result.status);
    follow_lifecycle();
    if (!is_question(pending.message)) return;
  }
  if (!result.batch || pending.id > abandoned_through_) arrived_.push_back(std::move(result));
}

void Worker::abandon() {
  const std::scoped_lock lock(mutex_);
  abandoned_through_ = last_id_;
  link_.control_block().cancelled_through.store(last_id_);
  std::erase_if(backlog_, [](const PendingTask& pending) { return is_fetch(pending.message); });
  pump();
  std::erase_if(arrived_, [](const Result& result) { return result.batch.has_value(); });
}

bool Worker::collect(std::vector<Result>& results) {
  const std::scoped_lock lock(mutex_);
  pump();
  std::ranges::move(arrived_, std::back_inserter(results));
  arrived_.clear();
  return !dead_;
}

bool Worker::prepare_wait() {
  link_.control_block().parent.prepare_wait();
  const std::scoped_lock lock(mutex_);
  if (!link_.control_block().replies.empty()) pump();
  return arrived_.empty() && !dead_;
}

void Worker::release(bool stay) {
  if (!lifecycle().release_was_sent()) control(Release{stay});
}

WakeCause Worker::await_release(std::uint64_t job, ipc::Deadline deadline,
                                ipc::Interruptible interruptible) {
  for (;;) {
    link_.control_block().parent.prepare_wait();
    {
      const std::scoped_lock lock(mutex_);
      pump();
      if (dead_ || lifecycle_.has_released(job) || link_.control_block().files_closed.load() != 0) {
        return WakeCause::kReady;
      }
    }
    const WakeCause cause = ipc::wait_one(bell(), deadline, interruptible).cause;
    if (cause != WakeCause::kReady) return cause;
  }
}

void Worker::park() {
  abandon();
  try {
    release(/*stay=*/true);
  } catch (const std::system_error&) {
    forbid_reuse();
  }
  const std::scoped_lock lock(mutex_);
  // One that is still importing the program may need any time for that.
  lifecycle_.park(joined() ? ipc::Clock::now() + kGracePeriod : ipc::kNever);
  follow_lifecycle();
}

bool Worker::claim() {
  const std::scoped_lock lock(mutex_);
  return !dead_ && lifecycle_.claim();
}

void Worker::forbid_reuse() {
  const std::scoped_lock lock(mutex_);
  lifecycle_.forbid_reuse();
  follow_lifecycle();
}

void Worker::stop(ipc::Deadline deadline) {
  abandon();
  const std::scoped_lock lock(mutex_);
  lifecycle_.stop(deadline);
  follow_lifecycle();
}

Lifecycle Worker::lifecycle() const {
  const std::scoped_lock lock(mutex_);
  return lifecycle_;
}

void Worker::follow_lifecycle() {
  if (lifecycle_.state() == Lifecycle::State::kStopping) {
    link_.control_block().stop.store(1);
    link_.notify_worker();
  }
  if (std::exchange(monitored_deadline_, lifecycle_.deadline()) != lifecycle_.deadline()) {
    WorkerMonitor::instance().bell().ring();
  }
}

void Worker::terminate() const {
  link_.control_block().terminating.store(1);
  link_.process().terminate();
}

WakeCause Worker::await_exit(ipc::Deadline deadline, ipc::Interruptible interruptible) {
  const WakeCause cause = ipc::wait_one(link_.process().waitable(), deadline, interruptible).cause;
  if (cause == WakeCause::kReady) mark_dead();
  return cause;
}

ipc::Deadline Worker::service() {
  const std::scoped_lock lock(mutex_);
  if (dead_) return ipc::kNever;
  pump();
  try {
    link_.forget_closed_chunks();
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the next round tries again.
  }
  const auto now = ipc::Clock::now();
  const ipc::Deadline kill_at = lifecycle_.deadline();
  if (kill_at == ipc::kNever) return kill_at;
  if (now < kill_at - kTerminateLead) return kill_at - kTerminateLead;
  if (!std::exchange(terminated_, true)) terminate();
  if (now < kill_at) return kill_at;
  link_.process().kill();
  return ipc::kNever;
}

void Worker::mark_dead() {
  const std::scoped_lock lock(mutex_);
  if (dead_) return;
  backlog_.clear();
  pump();  // What it published before it died is whole.
  died_loading_ = batch_under_way();
  dead_ = true;
  ++death_count;
  lent_.clear();
  kept_.clear();
  plain_pool().tidy();  // A forked worker has also held the batches that were out at its fork.
  pinned_pool().tidy();
  link_.parent_bell().ring();
  if (const auto bell = death_bell_.lock()) bell->ring();
}

void Worker::report_death_to(std::weak_ptr<const ipc::Doorbell> bell) {
  const std::scoped_lock lock(mutex_);
  death_bell_ = std::move(bell);
}

std::uint64_t Worker::deaths() {
  return death_count.load();
}

bool Worker::dead() const {
  const std::scoped_lock lock(mutex_);
  return dead_;
}

std::optional<Fetch> Worker::batch_under_way() const {
  if (lent_.empty()) return std::nullopt;
  const PendingTask& oldest = lent_.front();
  if (!is_fetch(oldest.message) || oldest.id != link_.control_block().started.load()) {
    return std::nullopt;
  }
  return std::get<Fetch>(oldest.message);
}

std::optional<Fetch> Worker::loading() const {
  const std::scoped_lock lock(mutex_);
  return dead_ ? died_loading_ : batch_under_way();
}

std::string Worker::read_stack() const {
  return joined() ? link_.read_stack(ipc::Clock::now() + kStackTimeout) : "";
}

}  // namespace ringloader::engine
