// Reads from a loader's figures what limits the loop. A front end adds how its options are spelled.
#pragma once

#include <string>

#include "ringloader/diagnosis/figures.hpp"

namespace ringloader::engine {

inline constexpr std::size_t kMostWorkersAdvised = 64;

enum class Cause : std::uint8_t {
  kNone,  ///< The loader keeps up, or has given no batch yet.
  kFewShards,
  kSlowSample,
  kFirstStart,
  kEpochStart,
  kIdleWorkers,
  kSending,
  kCollating,
  kStorage,
  kSpareCores,
  kSaturatedCores,
  kSampler,       ///< Only without workers.
  kCheapBatches,  ///< Likewise.
};

struct Diagnosis {
  Cause cause = Cause::kNone;
  std::string finding;      ///< Whole sentences, which name no option.
  std::size_t workers = 0;  ///< How many to try. It is 0 where more cannot help.
};

Diagnosis diagnose(const Figures& figures);

}  // namespace ringloader::engine
