#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ringloader/supervisor/front_end.hpp"
#include "ringloader/supervisor/incident.hpp"
#include "ringloader/supervisor/seeds.hpp"
#include "ringloader/supervisor/waiting.hpp"

namespace ringloader::engine {

/// Starts, replaces and releases the workers of one iterator, and runs epochs on them. It works on
/// the loop's thread, for Python and C++ alike:
///
///     running() ? drain(front_end) : start(front_end);
///     begin_epoch(front_end, epoch);
///     while (next(front_end) is a batch) advance(front_end);
///
/// What befalls a worker is an event, never an exception, and a death comes before any batch. The
/// front end's own exceptions pass through, and the call can then be made again.
class Supervisor {
 public:
  struct Options {
    std::size_t workers = 1;
    std::uint64_t base_seed = 0;
    bool persistent = true;  ///< If not, the workers serve one epoch.
    bool reusable = false;   ///< Workers that are released may wait for another supervisor.
    Waiting waiting;
  };

  struct Epoch {
    std::vector<Request> arguments;  ///< Of each worker's BeginEpoch. It may be empty.
    std::optional<BatchSeeds> seeds;
    std::size_t max_restarts = 0;
    std::optional<double> timeout;   ///< In seconds.
    std::uint64_t first_number = 0;  ///< A resumed epoch starts at a later batch and worker.
    std::size_t first_worker = 0;
    bool sampler_ends_for_good = false;  ///< It gives nothing after it has once given nothing.
    std::optional<LoadAhead> load_ahead;
  };

  struct Event {
    enum class Kind { kReady, kEnd, kDeath, kTimeout, kClosed };
    Kind kind = Kind::kReady;
    Scheduler::Delivery
        delivery;  ///< From next(), the batch. With a death or time-out, the worker.
    std::string message;
  };

  /// `seeds` and `history` are the loader's.
  Supervisor(Options options, std::shared_ptr<SeedPlan> seeds,
             std::shared_ptr<LoaderHistory> history);
  Supervisor(const Supervisor&) = delete;
  /// Ends the epoch, and after a whole one waits until the workers have closed their files.
  ~Supervisor();

  /// Starts workers. Those of a later call are of a new generation.
  void start(FrontEnd& front_end);
  bool running() const { return running_; }
  /// Between epochs, takes up new pipeline options.
  void reconfigure(FrontEnd& front_end);

  /// Drops the rest of the epoch. Its batches are not cancelled: in torch they advance the workers'
  /// random state. If workers have been released, it is no longer running afterwards.
  Event drain(FrontEnd& front_end);
  /// Releases the workers, and keeps their answers to HandOver for those of the next start(). One
  /// that finishes no batch in the grace period is stopped.
  Event hand_over(FrontEnd& front_end);
  /// Returns whether the batches that were loaded ahead were the right ones, if there were any.
  std::optional<bool> begin_epoch(FrontEnd& front_end, Epoch epoch);
  /// Drops the batches that were loaded ahead.
  void drop_guess();

  Event next(FrontEnd& front_end);
  /// The next batch, if it is there.
  std::optional<Scheduler::Delivery> take_ready();
  /// Call this as the loop gets a batch. It advances the sampler, and ends a finished epoch, since
  /// some frameworks never ask past the last batch.
  void advance(FrontEnd& front_end);
  std::size_t in_flight() const { return running_ ? pipeline_->progress().in_flight : 0; }

  /// Sends every worker a message, whose answers await_answers() then waits for.
  void broadcast(const Message& message, std::vector<Request> requests = {});
  Event await_answers(FrontEnd& front_end) { return gather_answers(front_end, deadline()); }
  const std::vector<std::optional<Result>>& answers() const { return answers_; }

  /// Has the workers exit, and does not wait. From now on next() gives `outcome`.
  void close(Event::Kind outcome) { end({outcome}, /*keep=*/false); }
  /// Of the current workers or, once they are gone, of the last.
  std::shared_ptr<Pinner> pinner() const;

 private:
  using Workers = Pipeline::Workers;

  // How far the sampler and the guess at the next epoch have come.
  struct Sampling {
    std::size_t spare_credits = 0;  // For which the sampler had no request.
    bool released = false;
    bool guessing = true;
    std::vector<Request> guessed;
  };

  // A death that is being dealt with. If the front end throws, the next call goes on with it.
  struct Death {
    std::size_t worker;
    std::optional<std::string> warning;  // Set once it is decided that the worker is replaced.
  };

  template <typename Step>
  Event run_until(FrontEnd& front_end, ipc::Deadline deadline, bool any_worker, Step step);
  Event gather_answers(FrontEnd& front_end, ipc::Deadline deadline);
  ipc::Deadline deadline() const;
  void send_start(FrontEnd& front_end, std::size_t index);
  void send_question(std::size_t index);
  void handle_death(FrontEnd& front_end);
  void judge_death(FrontEnd& front_end, std::size_t index);
  void replace(FrontEnd& front_end, std::size_t index);

  bool leave_epoch();
  void refill(FrontEnd& front_end);
  void submit(Request request);
  void release_finished_workers();
  void load_ahead(FrontEnd& front_end);
  bool check_guess(FrontEnd& front_end, const Epoch& epoch, std::vector<Request>& drawn);
  void end(Event outcome, bool keep);
  void await_release(const Waiting& waiting);

  const Options options_;
  const std::shared_ptr<SeedPlan> seeds_;
  const std::shared_ptr<LoaderHistory> history_;
  bool running_ = false;
  Event outcome_{Event::Kind::kClosed};  // What next() gives unless it is running.
  Workers workers_;
  std::vector<std::uint64_t> base_seeds_;
  std::vector<std::optional<Result>> handed_over_;
  std::shared_ptr<Pipeline> pipeline_;
  std::map<std::shared_ptr<Worker>, std::uint64_t> closing_;  // After a whole epoch, with each job.

  Epoch epoch_;
  bool in_epoch_ = false;
  bool finished_ = false;
  Sampling sampling_;
  std::optional<Death> death_;
  std::size_t restarts_ = 0;
  std::map<Request, std::size_t> deaths_;  // For each batch.

  Message question_;
  std::vector<Request> question_requests_;
  std::vector<std::uint64_t> question_tasks_;
  std::vector<std::optional<Result>> answers_;
};

}  // namespace ringloader::engine
