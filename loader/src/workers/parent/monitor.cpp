#include "ringloader/workers/parent/monitor.hpp"

#include <algorithm>

#include "ringloader/ipc/this_process.hpp"
#include "ringloader/workers/parent/worker.hpp"

namespace ringloader::engine {

void WorkerMonitor::adopt(std::shared_ptr<Worker> worker) {
  const std::scoped_lock lock(mutex_);
  if (!running_) {
    for (SlotPool* pool : {&plain_pool(), &pinned_pool()}) {
      pool->on_chunk_closed([this] { bell_.ring(); });
    }
    ipc::start_thread("ringloader", [this] { run(); }).detach();
    running_ = true;
  }
  workers_.push_back(std::move(worker));
  bell_.ring();
}

std::vector<std::shared_ptr<Worker>> WorkerMonitor::living() {
  const std::scoped_lock lock(mutex_);
  std::erase_if(workers_, [](const auto& worker) { return worker->dead(); });
  running_ = !workers_.empty();
  return workers_;
}

void WorkerMonitor::run() {
  for (auto workers = living(); !workers.empty(); workers = living()) {
    ipc::Deadline next_round = ipc::kNever;
    std::vector<ipc::Waitable> set;
    for (const auto& worker : workers) {
      next_round = std::min(next_round, worker->service());
      set.push_back(worker->link_.process().waitable());
    }
    set.push_back(bell_.waitable());

    const ipc::Woken woken = ipc::wait_any(set, next_round);
    if (woken.cause == ipc::Woken::Cause::kReady && woken.index < workers.size()) {
      workers[woken.index]->mark_dead();
    }
  }
}

}  // namespace ringloader::engine
