#include "ringloader/workers/parent/monitor.hpp"

#include <algorithm>
#include <system_error>

#include "ringloader/ipc/this_process.hpp"
#include "ringloader/workers/parent/worker.hpp"

namespace ringloader::engine {

namespace {

ipc::Deadline next_expiry() {
  return std::min(plain_pool().next_expiry(), pinned_pool().next_expiry());
}

}  // namespace

void WorkerMonitor::adopt(std::shared_ptr<Worker> worker) {
  for (SlotPool* pool : {&plain_pool(), &pinned_pool()}) {
    pool->on_change([] {
      try {
        instance().wake();
      } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
        // The next wake tries again.
      }
    });
  }
  {
    const std::scoped_lock lock(mutex_);
    workers_.push_back(std::move(worker));
  }
  wake();
}

void WorkerMonitor::wake() {
  const std::scoped_lock lock(mutex_);
  if (running_) return bell_.ring();
  if (workers_.empty() && next_expiry() == ipc::kNever) return;
  ipc::start_thread("ringloader", [this] { run(); }).detach();
  running_ = true;
}

// A worker may call wake() with its own lock held, so none is asked anything under this one.
std::optional<WorkerMonitor::Workers> WorkerMonitor::begin_round() {
  std::unique_lock lock(mutex_);
  Workers dead = workers_;
  lock.unlock();
  std::erase_if(dead, [](const auto& worker) { return !worker->dead(); });
  lock.lock();
  for (const auto& worker : dead) std::erase(workers_, worker);
  running_ = !workers_.empty() || next_expiry() != ipc::kNever;
  std::optional<Workers> living = running_ ? std::optional(workers_) : std::nullopt;
  lock.unlock();
  return living;
}

void WorkerMonitor::run() {
  while (const auto workers = begin_round()) {
    ipc::Deadline next_round = next_expiry();
    if (workers->empty() && next_round == ipc::kNever) continue;
    std::vector<ipc::Waitable> set;
    for (const auto& worker : *workers) {
      next_round = std::min(next_round, worker->service());
      set.push_back(worker->link_.process().waitable());
    }
    set.push_back(bell_.waitable());

    const ipc::Woken woken = ipc::wait_any(set, next_round);
    if (woken.cause == ipc::Woken::Cause::kReady && woken.index < workers->size()) {
      (*workers)[woken.index]->mark_dead();
    }
    if (next_expiry() <= ipc::Clock::now()) {
      plain_pool().tidy();
      pinned_pool().tidy();
    }
  }
}

}  // namespace ringloader::engine
