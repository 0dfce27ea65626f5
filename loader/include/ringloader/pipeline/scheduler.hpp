#pragma once

#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "ringloader/workers/parent/worker.hpp"

namespace ringloader::engine {

/// Which worker gets a batch, and in what order batches come out. It does no input or output.
class Scheduler {
 public:
  struct Options {
    std::size_t workers = 1;
    std::size_t window = 2;  ///< Batches asked for and not yet delivered.
    bool in_order = true;
    /// Any worker gives the same batch, so each goes to one that has nothing to do.
    bool any_worker = false;
  };

  struct Assignment {
    std::size_t worker;
    std::uint64_t number;
    Request request;
  };

  struct Delivery {
    std::size_t worker = 0;
    Request request;
    Result result;
  };

  explicit Scheduler(Options options) : options_(options), loads_(options.workers) {}

  /// The last epoch must be finished(). A resumed one starts at a later batch and worker.
  void begin_epoch(std::uint64_t first_number = 0, std::size_t first_worker = 0);

  /// True once for each time that the sampler is to be advanced.
  bool take_credit();
  bool has_credit() const { return credits_ > 0; }
  void add(Request request);
  /// The next batch that can go to a worker now.
  std::optional<Assignment> assign();
  void complete(std::size_t worker, Result result);
  /// The end of a worker's stream comes out in its place too, with the status kExhausted.
  std::optional<Delivery> deliver();

  /// Batches that have been asked for and not yet delivered.
  std::size_t in_flight() const { return batches_.size(); }
  bool all_assigned() const { return next_to_assign_ == next_number_; }
  bool finished() const { return batches_.empty(); }
  /// The worker for which delivery waits. Empty if any will do.
  std::optional<std::size_t> awaited() const;
  /// What `worker` has been given and has not completed, oldest first.
  std::vector<Assignment> unfinished(std::size_t worker) const;

 private:
  struct Batch {
    Request request;
    std::optional<std::size_t> worker;
    std::optional<Result> result;
  };

  struct WorkerLoad {
    bool exhausted = false;
    std::size_t unfinished = 0;
    std::size_t undelivered = 0;
  };

  bool accepts(const WorkerLoad& load) const;

  Options options_;
  std::vector<WorkerLoad> loads_;
  std::size_t active_ = 0;
  std::size_t turn_ = 0;
  std::size_t credits_ = 0;
  std::uint64_t next_number_ = 0;
  std::uint64_t next_to_assign_ = 0;
  std::map<std::uint64_t, Batch> batches_;
  std::deque<std::uint64_t> arrivals_;  // Kept only when order does not matter.
};

}  // namespace ringloader::engine
