#pragma once

#include <chrono>
#include <cstdint>

#include "ringloader/ipc/wait.hpp"
#include "ringloader/workers/protocol/protocol.hpp"

namespace ringloader::engine {

/// How long a worker may take over its exit, when somebody waits for that.
inline constexpr std::chrono::milliseconds kStopTimeout{800};
/// How long it may take over its last sample and its exit, when nobody waits. Torch allows as much.
inline constexpr std::chrono::milliseconds kGracePeriod{5000};

/// Where one worker is in its life, and by when it has to move on. It does no input or output.
///
///     kServing --park--> kIdle --claim--> kServing        (each Start message begins a job)
///         +-----------------+-----stop--> kStopping
class Lifecycle {
 public:
  enum class State { kServing, kIdle, kStopping };
  enum class Exit {
    kCrashed,
    kFinished,      ///< It was released, and said that it would leave.
    kNeedsRestart,  ///< It had been idle, and did not take up its job, as a new worker might have.
  };

  State state() const { return state_; }
  std::uint64_t job() const { return job_; }
  /// When the worker is to be killed.
  ipc::Deadline deadline() const { return deadline_; }
  bool release_was_sent() const { return release_sent_ == job_; }
  bool has_released(std::uint64_t job) const { return released_ >= job; }
  /// What the end of the process means, if it comes now.
  Exit exit() const;

  void sent(const Message& message);
  void answered(const Message& message, std::uint64_t job, Status status);

  /// The worker waits for another job, if it answers Release by the deadline and may be reused.
  void park(ipc::Deadline deadline);
  /// False unless it was idle.
  bool claim();
  void forbid_reuse();
  /// A later call can only bring the deadline forward.
  void stop(ipc::Deadline deadline);

 private:
  State state_ = State::kServing;
  ipc::Deadline deadline_ = ipc::kNever;
  bool reusable_ = true;
  bool was_idle_ = false;
  // Jobs are numbered from 1. Each of these is the last job that has come so far.
  std::uint64_t job_ = 0;
  std::uint64_t started_ = 0;
  std::uint64_t release_sent_ = 0;
  std::uint64_t released_ = 0;
  std::uint64_t finished_ = 0;
  std::uint64_t claimed_ = 0;
};

}  // namespace ringloader::engine
