#pragma once

#include <set>

#include "ringloader/loader.hpp"

namespace ringloader::detail {

using Failures = std::vector<SampleLog::Failure>;

/// Under `max_bad_samples`, a worker's batch ends with the samples that it has left out.
void append_failures(Writer& batch, const Failures& failures);
Failures failures_in(const engine::Payload& batch);

/// Holds each epoch to its `max_bad_samples`. It counts in the order of delivery, so the outcome is
/// the same for any number of workers, and it counts a sample once however often that is asked for.
class BadSampleBudget {
 public:
  explicit BadSampleBudget(const Loader::Options& options) : options_(options) {}

  void begin_epoch() { counted_.clear(); }
  /// Warns of a batch's bad samples, or throws for the one that is too many.
  void admit(const Failures& failures);
  const std::vector<engine::Figures::BadSample>& left_out() const { return left_out_; }

 private:
  const Loader::Options& options_;
  std::set<std::size_t> counted_;
  std::vector<engine::Figures::BadSample> left_out_;
};

}  // namespace ringloader::detail
