#include "ringloader/native/sample_log.hpp"

#include <utility>

namespace ringloader {
namespace {

std::string note_on_sample(std::size_t index) {
  return "\nThe dataset threw this for the sample at index " + std::to_string(index) + ".";
}

}  // namespace

void SampleLog::begin_batch(engine::StageTimer& timer, bool skips) {
  timer_ = &timer;
  skips_ = skips;
  is_collating_ = false;
  is_left_out_.clear();
  left_out_.clear();
  note_.clear();
}

void SampleLog::end_fetch() {
  if (!std::exchange(is_collating_, true)) timer_->lap(&engine::Timing::fetch);
}

void SampleLog::end_batch() {
  timer_->lap(is_collating_ ? &engine::Timing::collate : &engine::Timing::fetch);
}

void SampleLog::fail(std::size_t place, std::size_t index) {
  note_ = note_on_sample(index);
  if (!skips_) throw;
  is_left_out_[place] = true;
  left_out_.push_back({index, describe_error(), std::current_exception()});
  note_.clear();
  if (left_out_.size() < is_left_out_.size()) return;
  note_ = note_on_sample(left_out_.front().index) +
          " Its batch has no good sample, and max_bad_samples never leaves out a whole batch.";
  std::rethrow_exception(left_out_.front().error);
}

void SampleLog::blame(Indices indices) {
  if (!note_.empty() || indices.empty()) return;
  note_ = "\nThis was thrown for the batch of indices [";
  for (const std::size_t index : indices) note_ += std::to_string(index) + ", ";
  note_.replace(note_.size() - 2, 2, "].");
}

std::string SampleLog::describe_error() const {
  try {
    throw;
  } catch (const std::exception& error) {
    return error.what() + note_;
  } catch (...) {
    return "an exception that is no std::exception" + note_;
  }
}

}  // namespace ringloader
