#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "ringloader/pinning/pinner.hpp"
#include "ringloader/pipeline/history.hpp"
#include "ringloader/pipeline/scheduler.hpp"

namespace ringloader::engine {

/// Carries requests to a set of workers and their batches back, for the supervisor.
///
/// The loop's thread drains the reply rings itself, unless batches are pinned or go to whichever
/// worker is free. Then the pin thread drains them ahead of the loop. After close(), no call has
/// any effect.
class Pipeline : public std::enable_shared_from_this<Pipeline> {
 public:
  using Workers = std::vector<std::shared_ptr<Worker>>;

  struct Options {
    Scheduler::Options scheduling;
    std::optional<Pinner::Options> pinning;
  };

  struct Progress {
    std::size_t in_flight;
    bool all_assigned;
    bool has_credit;
  };

  /// The owner must call close(), since the pin thread holds the pipeline too.
  static std::shared_ptr<Pipeline> start(Workers workers, Options options,
                                         std::shared_ptr<LoaderHistory> history);
  Pipeline(Workers workers, Options options, std::shared_ptr<LoaderHistory> history);

  /// Nothing of the last epoch may be in flight.
  void begin_epoch(std::uint64_t first_number, std::size_t first_worker);
  bool take_credit();
  void submit(Request request);

  /// Loads a batch of the next epoch, while this one ends.
  void submit_ahead(Request request);
  /// In place of begin_epoch(): the next epoch begins with those batches.
  void adopt_ahead();
  void drop_ahead();

  /// The epoch has ended, so the loader and its workers give their memory back if none follows.
  void rest();

  /// Takes in what workers have sent. The three calls below then report it. So that a batch costs
  /// the same with any number of workers, it may ask only the one whose batch is next, unless one
  /// has died or wait() was for `any`.
  void collect();
  /// Only a `wanted` batch is made ready for the loop, and counts in the statistics.
  std::optional<Scheduler::Delivery> deliver(bool wanted);
  /// A worker's answer to that question, once, if it has answered no other since.
  std::optional<Result> take_answer(std::size_t worker, std::uint64_t task);
  /// A worker that has died, once.
  std::optional<std::size_t> take_death();
  /// Sleeps until collect() would find a death or the next batch, or with `any`, anything at all.
  ipc::Woken::Cause wait(bool any, ipc::Deadline deadline, ipc::Interruptible interruptible);

  Progress progress() const;
  /// The worker for which the loop waits.
  std::size_t awaited() const;
  /// The request that a worker is loading, or was when it died. Null if there is none.
  Request loading(std::size_t index) const;
  /// Gives a dead worker's unfinished batches to `worker`, which takes its place.
  void replace(std::size_t index, std::shared_ptr<Worker> worker);

  Pinner* pinner() { return pinner_ ? &*pinner_ : nullptr; }
  /// Stops the pin thread, and drops what has not been delivered. Any thread may call it.
  void close();

 private:
  struct Epoch {
    std::uint64_t id;
    Scheduler scheduler;
  };

  Epoch new_epoch(std::uint64_t first_number, std::size_t first_worker);
  void run_pin_thread() noexcept;
  void wake();
  void gather();
  void gather_from(std::size_t index, const std::shared_ptr<Worker>& worker);
  void accept(std::size_t index, Result& result);
  void dispatch(Epoch& epoch);
  void notify_loop();
  ipc::Woken::Cause await_workers(const ipc::Doorbell& bell, ipc::Deadline deadline,
                                  ipc::Interruptible interruptible);

  const Options options_;
  const std::shared_ptr<LoaderHistory> history_;
  std::optional<Pinner> pinner_;
  const std::shared_ptr<ipc::Doorbell> loop_bell_ = std::make_shared<ipc::Doorbell>();
  std::optional<ipc::Doorbell> pin_bell_;  // Set if there is a pin thread.
  ipc::WaitFlag loop_waits_;
  std::atomic<bool> has_news_{false};  // Since the last collect().
  std::atomic<bool> closed_{false};
  std::atomic<bool> in_epoch_{false};
  std::atomic<bool> gather_all_{true};
  std::atomic<std::uint64_t> deaths_seen_{0};
  std::atomic<std::thread::id> pin_thread_;
  std::future<void> pin_thread_ended_;

  mutable std::mutex mutex_;
  Workers workers_;
  std::vector<bool> dead_;
  std::vector<std::size_t> new_deaths_;
  std::vector<std::optional<Result>> answers_;
  Epoch current_;
  std::optional<Epoch> ahead_;
};

}  // namespace ringloader::engine
