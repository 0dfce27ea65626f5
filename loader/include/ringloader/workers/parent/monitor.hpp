#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "ringloader/ipc/doorbell.hpp"
#include "ringloader/ipc/per_process.hpp"

namespace ringloader::engine {

class Worker;

/// The thread that looks after every worker of the process while the loop computes: it grants
/// room, notices deaths, enforces deadlines and gives idle memory back. It needs no GIL, sleeps
/// until there is something to do, and exists only while there is a worker or such memory.
class WorkerMonitor {
 public:
  static WorkerMonitor& instance() { return ipc::per_process<WorkerMonitor>(); }

  /// Holds the worker until its process has ended.
  void adopt(std::shared_ptr<Worker> worker);
  const ipc::Doorbell& bell() const { return bell_; }

 private:
  using Workers = std::vector<std::shared_ptr<Worker>>;

  /// Has the thread make a round, and starts it if need be.
  void wake();
  void run();
  /// The living workers. Empty if the thread is to end, and then `running_` is false.
  std::optional<Workers> begin_round();

  ipc::Doorbell bell_;
  std::mutex mutex_;
  Workers workers_;
  bool running_ = false;
};

}  // namespace ringloader::engine
