#pragma once

#include <cstdint>
#include <map>

#include "ringloader/batch/bytes.hpp"

namespace ringloader {

/// Where a loader stands. The sampler runs ahead of the loop, so a position holds the requests in
/// between, and belongs with the sampler's state of the same moment.
struct LoaderPosition {
  std::uint64_t seed = 0;
  bool seed_per_batch = false;
  std::uint64_t epochs = 0;    ///< How many have begun.
  bool in_epoch = false;       ///< The loop has yet to see the end of the last.
  std::uint64_t requests = 0;  ///< How many the sampler has written in that epoch.
  std::uint64_t checksum = 0;  ///< Of those requests.
  /// Those whose batches the loop has not had, by their numbers in the epoch.
  std::map<std::uint64_t, engine::Bytes> pending;
};

}  // namespace ringloader
