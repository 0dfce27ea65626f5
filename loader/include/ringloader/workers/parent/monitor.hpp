#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "ringloader/ipc/doorbell.hpp"
#include "ringloader/ipc/per_process.hpp"

namespace ringloader::engine {

class Worker;

/// The thread that looks after every worker of the process while the loop computes: it grants
/// room, notices deaths and enforces deadlines. It needs no GIL, sleeps until there is something
/// to do, and exists only while a worker does.
class WorkerMonitor {
 public:
  static WorkerMonitor& instance() { return ipc::per_process<WorkerMonitor>(); }

  /// Holds the worker until its process has ended.
  void adopt(std::shared_ptr<Worker> worker);
  const ipc::Doorbell& bell() const { return bell_; }

 private:
  void run();
  /// Empty when the thread is to end.
  std::vector<std::shared_ptr<Worker>> living();

  ipc::Doorbell bell_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<Worker>> workers_;
  bool running_ = false;
};

}  // namespace ringloader::engine
