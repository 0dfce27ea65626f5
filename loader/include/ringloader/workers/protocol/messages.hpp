// What a parent can ask of a worker. Each message comes with a request, which is the front end's
// own argument to it.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "ringloader/batch/batch_seeds.hpp"

namespace ringloader::engine {

/// Load a batch. This alone can be cancelled.
struct Fetch {
  std::uint64_t epoch = 0;
  std::uint64_t number = 0;  ///< The batch's place in the epoch.
};

/// Take up a job. A worker that has waited for it may answer kLeaving, and is then restarted.
struct Start {
  std::uint64_t index = 0;
  std::uint64_t workers = 1;
  std::uint64_t base_seed = 0;
};

/// The answer is the worker's position, where the front end keeps track of one.
struct BeginEpoch {
  std::optional<BatchSeeds> seeds;
};

/// The batches that follow are a guess at the next epoch's. Remember the random state.
struct LoadAhead {
  std::optional<BatchSeeds> seeds;
};

/// The guess is dropped: go back to where LoadAhead found the worker.
struct Rewind {};

/// Answer a question about the worker's copy of the dataset.
struct Inspect {};

/// The answer is what a successor needs in order to go on where this worker stands.
struct HandOver {};

/// Drop the job, and close its files. The answer is kDone if the worker is as good as a new one,
/// and kLeaving if it is not, or was not asked to stay.
struct Release {
  bool stay = false;
};

using Message =
    std::variant<Fetch, Start, BeginEpoch, LoadAhead, Rewind, Inspect, HandOver, Release>;

/// Whether a front end may wait for the answer.
inline bool is_question(const Message& message) {
  return std::holds_alternative<BeginEpoch>(message) || std::holds_alternative<Inspect>(message) ||
         std::holds_alternative<HandOver>(message);
}

inline bool is_fetch(const Message& message) {
  return std::holds_alternative<Fetch>(message);
}

}  // namespace ringloader::engine
