#pragma once

#include <cstdint>
#include <cstdlib>
#include <optional>

#include "ringloader/batch/batch_seeds.hpp"

namespace ringloader::engine {

/// Gives out every seed of one loader.
///
/// Workers seed themselves from a base seed and their index. In generation zero the base seed is
/// the one that the front end drew, as torch does. A worker that takes over from another, after a
/// death, a refresh or a resume, is of a new generation, and so repeats no draw.
struct SeedPlan {
  std::optional<std::uint64_t> run_seed;  ///< The base seed of the loader's first epoch.
  std::uint64_t epochs = 0;               ///< How many have begun.
  std::uint64_t generation = 0;

  /// The base seed of a new generation.
  std::uint64_t renew(std::uint64_t base_seed) {
    return derive_seed(~base_seed, generation++) >> 1;
  }

  /// The same for workers that join an epoch after `batches`. Stored states depend on this value.
  std::uint64_t resume(std::uint64_t base_seed, std::uint64_t batches) {
    ++generation;
    return derive_seed(base_seed, batches) >> 1;
  }

  /// The seeds of the next epoch's batches. With several ranks, the keys count too.
  BatchSeeds peek_epoch(bool several_ranks) const {
    return {derive_seed(run_seed.value(), epochs), true, several_ranks};
  }

  BatchSeeds begin_epoch(std::uint64_t base_seed, bool several_ranks) {
    run_seed = run_seed.value_or(base_seed);
    const BatchSeeds seeds = peek_epoch(several_ranks);
    ++epochs;
    return seeds;
  }
};

/// Whether a launcher such as torchrun has started this process as one of several ranks.
inline bool has_several_ranks() {
  const char* world_size = std::getenv("WORLD_SIZE");
  return world_size != nullptr && std::strtol(world_size, nullptr, 10) > 1;
}

}  // namespace ringloader::engine
