#pragma once

#include <cstdint>

namespace ringloader::engine {

/// A seed for the `index`-th child of `seed`: an epoch of a run, or a batch of an epoch. This is
/// SplitMix64's output function, cut to 63 bits. Saved loader states depend on it: never change it.
constexpr std::uint64_t derive_seed(std::uint64_t seed, std::uint64_t index) {
  std::uint64_t bits = seed + ((index + 1) * 0x9E3779B97F4A7C15);
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return (bits ^ (bits >> 31)) >> 1;
}

}  // namespace ringloader::engine
