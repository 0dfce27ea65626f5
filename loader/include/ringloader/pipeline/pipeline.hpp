#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "ringloader/pinning/pinner.hpp"
#include "ringloader/pipeline/history.hpp"
#include "ringloader/pipeline/incident.hpp"
#include "ringloader/pipeline/scheduler.hpp"

namespace ringloader::engine {

/// Runs epochs over a set of workers. The front end starts the workers, advances the sampler and
/// decodes batches:
///
///     while (pipeline.take_credit()) pipeline.submit(the sampler's next request);
///     switch (pipeline.next(deadline).kind) { ... }
///
/// The caller drains the result rings itself, unless batches are pinned or go to whichever worker
/// is free. Then the pin thread drains them ahead of the loop.
class Pipeline : public std::enable_shared_from_this<Pipeline> {
 public:
  struct Options {
    Scheduler::Options scheduling;
    std::size_t max_restarts = 0;  ///< For each epoch.
    std::optional<Pinner::Options> pinning;
  };

  struct Event {
    enum class Kind { kBatch, kCredit, kEnd, kDeath, kTimeout, kInterrupt, kClosed };
    Kind kind;
    Scheduler::Delivery delivery;
  };

  /// The owner must call close(), since the pin thread holds the pipeline too.
  static std::shared_ptr<Pipeline> start(std::vector<std::shared_ptr<Worker>> workers,
                                         Options options, std::shared_ptr<LoaderHistory> history);
  Pipeline(std::vector<std::shared_ptr<Worker>> workers, Options options,
           std::shared_ptr<LoaderHistory> history);

  /// Any earlier epoch must have been drained: abandon_epoch(), then next() until kEnd.
  void begin_epoch(std::uint64_t first_number = 0, std::size_t first_worker = 0);
  /// Asks for no more batches, and leaves those in flight out of the statistics.
  void abandon_epoch();

  bool take_credit();
  void submit(Request request);
  /// kBatch carries a batch, the user's exception or a failure. After any kind, call again.
  Event next(ipc::Deadline deadline, ipc::Interruptible interruptible = ipc::Interruptible::kNo);
  /// As next(), with kTimeout where that would wait.
  Event poll();
  /// Nothing is in flight, and the sampler is not due.
  bool finished() const;

  /// After kDeath or kTimeout, the worker concerned.
  Incident incident() const;
  /// Whether the worker of a kDeath may be replaced. If so, that counts against the limit.
  bool spend_restart();
  /// Gives a dead worker's unfinished batches to `worker`, which takes its place.
  void replace(std::size_t index, std::shared_ptr<Worker> worker);

  Pinner* pinner() { return pinner_ ? &*pinner_ : nullptr; }
  /// Stops the pin thread, cancels what is in flight and lets go of the workers. Any thread may
  /// call it, any number of times.
  void close();

 private:
  using Workers = std::vector<std::shared_ptr<Worker>>;

  void run_pin_thread();
  void gather();
  void dispatch();
  ipc::Woken::Cause await_workers(std::optional<std::size_t> awaited, const ipc::Doorbell& bell,
                                  ipc::Deadline deadline, ipc::Interruptible interruptible);
  Workers workers() const;
  std::optional<std::size_t> first_dead() const;

  const Options options_;
  const std::shared_ptr<LoaderHistory> history_;
  std::optional<Pinner> pinner_;
  ipc::Doorbell loop_bell_;
  std::optional<ipc::Doorbell> pin_bell_;  // Set if there is a pin thread.
  ipc::WaitFlag loop_waits_;

  mutable std::mutex mutex_;
  std::thread pin_thread_;
  Workers workers_;
  std::vector<bool> dead_;
  Scheduler scheduler_;
  std::map<std::uint64_t, std::size_t> deaths_;  // Deaths for each batch.
  std::size_t restarts_ = 0;
  bool abandoned_ = false;
  std::atomic<bool> closed_{false};
};

}  // namespace ringloader::engine
