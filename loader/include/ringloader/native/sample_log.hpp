#pragma once

#include <cstdint>
#include <exception>
#include <span>
#include <string>
#include <vector>

#include "ringloader/workers/protocol/stage_timer.hpp"

namespace ringloader {

/// What becomes of the samples of the batch that a source is loading.
class SampleLog {
 public:
  using Indices = std::span<const std::size_t>;

  struct Failure {
    std::size_t index = 0;
    std::string message;       ///< It ends by naming the sample.
    std::exception_ptr error;  ///< Null outside the process that threw it.
  };

  /// Calls `keep(load(index))` for each sample that has not been left out. If `load` throws, the
  /// sample is left out under `max_bad_samples`, and otherwise the exception passes. So does the
  /// first one of a batch that has no good sample. A batch may take several such passes.
  template <typename Load, typename Keep>
  void each(Indices indices, Load load, Keep keep) {
    is_left_out_.resize(indices.size());
    for (std::size_t place = 0; place < indices.size(); ++place) {
      if (is_left_out_[place]) continue;
      bool is_loaded = false;
      try {
        auto sample = load(indices[place]);
        is_loaded = true;
        keep(std::move(sample));
      } catch (...) {
        if (is_loaded) throw;
        fail(place, indices[place]);
      }
      timer_->end_sample(static_cast<std::uint32_t>(place));
    }
  }

  /// The samples have been loaded, and the rest of the batch's time is for collating.
  void end_fetch();
  /// Names the whole batch in the error that is passing, unless that names a sample.
  void blame(Indices indices);
  bool skips() const { return skips_; }
  const std::vector<Failure>& left_out() const { return left_out_; }

  // The loader calls these.
  void begin_batch(engine::StageTimer& timer, bool skips);
  void end_batch();
  /// The message of the exception that is being handled, with the samples that are to blame.
  std::string describe_error() const;

 private:
  void fail(std::size_t place, std::size_t index);

  engine::StageTimer* timer_ = nullptr;
  bool skips_ = false;
  bool is_collating_ = false;
  std::vector<bool> is_left_out_;
  std::vector<Failure> left_out_;
  std::string note_;
};

}  // namespace ringloader
