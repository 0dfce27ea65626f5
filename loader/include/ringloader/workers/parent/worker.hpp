#pragma once

#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "ringloader/workers/parent/link.hpp"
#include "ringloader/workers/parent/unpack.hpp"

namespace ringloader::engine {

/// How long a dismissed worker may take over its exit, when somebody waits for it.
inline constexpr std::chrono::milliseconds kStopTimeout{800};

/// A flattened draft that says what to load.
using Request = std::shared_ptr<const Bytes>;

struct Result {
  std::uint64_t number = 0;
  Status status = Status::kDone;
  Payload payload;
  Timing timing;
  std::exception_ptr failure;  ///< If set, it stands in place of the status and the payload.
};

/// The parent's half of protocol.hpp, for one worker. Any thread may call it.
class Worker : public std::enable_shared_from_this<Worker> {
 public:
  static std::shared_ptr<Worker> create() { return ipc::make_process_local<Worker>(); }

  const ipc::Handle& child_end() const { return link_.child_end(); }
  /// The front end has started the process. All calls below need this one first.
  void started(ipc::ProcessId id);
  ipc::ProcessId id() const { return link_.process().id(); }

  void fetch(std::uint64_t number, Request request, std::shared_ptr<SlotSizer> sizer);
  /// Sends a front end's message. It is handled after the tasks sent before it.
  void control(Request message);
  std::uint64_t share(const ipc::Segment& segment);
  /// Cancels the batches sent so far, and drops their results.
  void abandon();

  /// Appends the batches that have arrived. False once the worker is dead and no more will come.
  bool collect(std::vector<Result>& results);
  /// Has bell() ring for the next arrival. False if there is something to collect already.
  bool prepare_wait();
  void cancel_wait() { link_.control_block().parent.cancel_wait(); }
  /// Also rings when the worker dies.
  ipc::Waitable bell() const { return link_.parent_bell().waitable(); }

  /// Waits until every task is answered, or the worker is dead.
  ipc::Woken::Cause await_idle(ipc::Deadline deadline, ipc::Interruptible interruptible);
  /// The answer to the last control message, once.
  std::optional<Result> take_answer();

  /// Asks the worker to exit, and returns at once. It gets SIGTERM shortly before `deadline`, and
  /// SIGKILL at it. A later call can only bring the deadline forward.
  void stop(ipc::Deadline deadline);
  ipc::Woken::Cause await_exit(ipc::Deadline deadline, ipc::Interruptible interruptible);

  bool dead() const;
  /// Whether it got as far as WorkerLoop::join().
  bool joined() const { return link_.control_block().joined.load() != 0; }
  /// The number of the batch that it is loading, or was when it died.
  std::optional<std::uint64_t> loading() const;
  std::string read_stack() const;

 private:
  friend class WorkerMonitor;

  struct PendingTask {
    std::uint64_t id;
    std::uint64_t number;
    TaskKind kind;
    Request request;
    std::shared_ptr<SlotSizer> sizer;
    SlotLeases leases;
    std::exception_ptr refusal;
  };

  /// The monitor's round. Returns when the next one is due.
  ipc::Deadline service();
  void mark_dead();

  void post(TaskKind kind, std::uint64_t number, Request request, std::shared_ptr<SlotSizer> sizer);
  void pump();
  void send_backlog();
  void send(PendingTask& pending);
  void grant(PendingTask& pending, std::uint64_t size);
  Result read_reply(PendingTask& pending, const Reply& reply);
  void store(const PendingTask& pending, Result result);
  std::optional<std::uint64_t> batch_under_way() const;

  Link link_;
  mutable std::mutex mutex_;
  std::uint64_t last_id_ = 0;
  std::uint64_t abandoned_through_ = 0;
  std::deque<PendingTask> backlog_;
  std::deque<PendingTask> lent_;
  std::vector<Result> arrived_;
  std::optional<Result> answer_;
  Kept kept_;
  ipc::Deadline terminate_at_ = ipc::kNever;
  ipc::Deadline kill_at_ = ipc::kNever;
  bool dead_ = false;
  std::optional<std::uint64_t> died_loading_;
};

}  // namespace ringloader::engine
