#pragma once

#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "ringloader/workers/parent/lifecycle.hpp"
#include "ringloader/workers/parent/link.hpp"
#include "ringloader/workers/parent/unpack.hpp"

namespace ringloader::engine {

/// A flattened draft that says what to load.
using Request = std::shared_ptr<const Bytes>;

struct Result {
  std::uint64_t task = 0;
  std::optional<Fetch> batch;  ///< Empty for the answer to any other message.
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

  void fetch(Fetch batch, Request request, std::shared_ptr<SlotSizer> sizer);
  /// Sends any other message, which is handled after the tasks before it. Returns the task's id.
  std::uint64_t control(const Message& message, Request request = {});
  std::uint64_t share(const ipc::Segment& segment);
  /// Cancels the batches sent so far, and drops their results.
  void abandon();

  /// Appends the results that have arrived. False once the worker is dead and no more will come.
  bool collect(std::vector<Result>& results);
  /// Has bell() ring for the next arrival. False if there is something to collect already.
  bool prepare_wait();
  void cancel_wait() { link_.control_block().parent.cancel_wait(); }
  /// Also rings when the worker dies.
  ipc::Waitable bell() const { return link_.parent_bell().waitable(); }

  /// Has this bell ring too when the worker dies.
  void report_death_to(std::weak_ptr<const ipc::Doorbell> bell);
  /// Rises whenever any worker of this process has died.
  static std::uint64_t deaths();

  void rest() const { link_.rest(); }
  /// Sends Release, unless this job has had it.
  void release(bool stay);
  /// Waits until the worker has closed the files of that job.
  ipc::Woken::Cause await_release(std::uint64_t job, ipc::Deadline deadline,
                                  ipc::Interruptible interruptible);

  // The steps of Lifecycle. None of them waits. A worker gets SIGTERM shortly before its deadline,
  // and SIGKILL at it.
  void park();
  bool claim();
  void forbid_reuse();
  void stop(ipc::Deadline deadline);
  Lifecycle lifecycle() const;

  /// Sends a SIGTERM that ends the worker even where the program handles that signal.
  void terminate() const;
  ipc::Woken::Cause await_exit(ipc::Deadline deadline, ipc::Interruptible interruptible);

  /// Whether this is a forked child's copy, on which nothing else may be called.
  bool inherited() const { return origin_.inherited(); }
  bool dead() const;
  /// Whether it got as far as WorkerLoop::join().
  bool joined() const { return link_.control_block().joined.load() != 0; }
  /// The batch that it is loading, or was when it died.
  std::optional<Fetch> loading() const;
  std::string read_stack() const;

 private:
  friend class WorkerMonitor;

  struct PendingTask {
    std::uint64_t id;
    std::uint64_t job;
    Message message;
    Request request;
    std::shared_ptr<SlotSizer> sizer;
    SlotLeases leases;
    std::exception_ptr refusal;
  };

  /// The monitor's round. Returns when the next one is due.
  ipc::Deadline service();
  void mark_dead();

  std::uint64_t post(const Message& message, Request request, std::shared_ptr<SlotSizer> sizer);
  void follow_lifecycle();
  void pump();
  void send_backlog();
  void send(PendingTask& pending);
  void grant(PendingTask& pending, std::uint64_t size);
  Result read_reply(PendingTask& pending, const Reply& reply);
  void store(const PendingTask& pending, Result result);
  std::optional<Fetch> batch_under_way() const;

  ipc::Origin origin_;
  Link link_;
  mutable std::mutex mutex_;
  std::uint64_t last_id_ = 0;
  std::uint64_t abandoned_through_ = 0;
  std::deque<PendingTask> backlog_;
  std::deque<PendingTask> lent_;
  std::vector<Result> arrived_;
  Kept kept_;
  std::weak_ptr<const ipc::Doorbell> death_bell_;
  Lifecycle lifecycle_;
  ipc::Deadline monitored_deadline_ = ipc::kNever;
  bool terminated_ = false;
  bool dead_ = false;
  std::optional<Fetch> died_loading_;
};

}  // namespace ringloader::engine
