#pragma once

#include <cstdint>

#include "ringloader/batch/bytes.hpp"

namespace ringloader::engine {

/// XXH64. To cover several pieces, pass the checksum of those before as the seed.
std::uint64_t checksum(ByteSpan bytes, std::uint64_t seed = 0);

/// A quicker checksum for large data. Whole blocks of 1 KiB go through XXH3's rounds, from
/// accumulators of 0 and with a secret of our own. XXH64 covers the accumulators and the rest.
std::uint64_t bulk_checksum(ByteSpan bytes, std::uint64_t seed);

/// The checksum of all that comes before a structure's last member, which is to hold it.
template <typename T>
std::uint64_t checksum_of_fields(const T& fields) {
  return checksum(std::as_bytes(std::span(&fields, 1)).first(sizeof(T) - sizeof(std::uint64_t)));
}

}  // namespace ringloader::engine
