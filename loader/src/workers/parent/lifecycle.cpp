#include "ringloader/workers/parent/lifecycle.hpp"

#include <algorithm>

namespace ringloader::engine {

Lifecycle::Exit Lifecycle::exit() const {
  if (finished_ == job_) return Exit::kFinished;
  return was_idle_ && started_ < job_ ? Exit::kNeedsRestart : Exit::kCrashed;
}

void Lifecycle::sent(const Message& message) {
  if (std::holds_alternative<Start>(message)) ++job_;
  if (std::holds_alternative<Release>(message)) release_sent_ = job_;
}

void Lifecycle::answered(const Message& message, std::uint64_t job, Status status) {
  const bool leaving = status == Status::kLeaving;
  if (std::holds_alternative<Start>(message)) {
    if (leaving) return stop(ipc::Clock::now() + kStopTimeout);
    started_ = job;
  } else if (std::holds_alternative<Release>(message) && leaving) {
    finished_ = job;
    forbid_reuse();
    // It has been claimed, and its next job waits for a restart.
    if (claimed_ >= job) stop(ipc::Clock::now() + kStopTimeout);
  } else if (std::holds_alternative<Release>(message)) {
    released_ = job;
    if (state_ != State::kStopping) deadline_ = ipc::kNever;
  }
}

void Lifecycle::park(ipc::Deadline deadline) {
  if (state_ == State::kStopping) return;
  if (!reusable_) return stop(ipc::Clock::now() + kGracePeriod);
  state_ = State::kIdle;
  if (!has_released(job_)) deadline_ = deadline;
}

bool Lifecycle::claim() {
  if (state_ != State::kIdle) return false;
  state_ = State::kServing;
  was_idle_ = true;
  claimed_ = job_;
  return true;
}

void Lifecycle::forbid_reuse() {
  reusable_ = false;
  if (state_ == State::kIdle) stop(ipc::Clock::now() + kGracePeriod);
}

void Lifecycle::stop(ipc::Deadline deadline) {
  state_ = State::kStopping;
  deadline_ = std::min(deadline_, deadline);
}

}  // namespace ringloader::engine
