#pragma once

#include <string>

#include "ringloader/workers/parent/worker.hpp"

namespace ringloader::engine {

/// A worker that has died, or for which the loop has waited too long.
struct Incident {
  std::size_t index = 0;
  std::shared_ptr<Worker> worker;
  Request loading;  ///< Null if it was between batches.
  bool batch_keeps_killing = false;
};

/// This many deaths over one batch are no accident.
inline constexpr std::size_t kMaxDeathsPerBatch = 3;

/// `samples` is the front end's wording of `incident.loading`; it may be empty.
std::string describe_death(const Incident& incident, int exit_code, const std::string& samples);
std::string describe_timeout(const Incident& incident, double seconds, const std::string& samples);

}  // namespace ringloader::engine
