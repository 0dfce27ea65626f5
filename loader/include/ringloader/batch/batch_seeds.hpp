#pragma once

#include <cstdint>

#include "ringloader/batch/bytes.hpp"

namespace ringloader::engine {

/// A seed for the `index`-th child of `seed`: an epoch of a run, or a batch of an epoch. This is
/// SplitMix64's output function, cut to 63 bits. Saved loader states depend on it: never change it.
constexpr std::uint64_t derive_seed(std::uint64_t seed, std::uint64_t index) {
  std::uint64_t bits = seed + ((index + 1) * 0x9E3779B97F4A7C15);
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return (bits ^ (bits >> 31)) >> 1;
}

/// The seeds of one epoch's batches. They do not depend on which process loads a batch.
struct BatchSeeds {
  std::uint64_t epoch_seed = 0;
  bool by_number = true;  ///< A batch's seed follows from its place in the epoch.
  bool by_keys = false;   ///< It follows from what the batch asks for, so that ranks differ.

  std::uint64_t of(std::uint64_t number, ByteSpan keys) const {
    std::uint64_t seed = by_number ? derive_seed(epoch_seed, number) : epoch_seed;
    for (const std::byte byte : by_keys ? keys : ByteSpan()) {
      seed = derive_seed(seed, std::to_integer<std::uint64_t>(byte));
    }
    return seed;
  }

  friend bool operator==(const BatchSeeds&, const BatchSeeds&) = default;
};

}  // namespace ringloader::engine
