#pragma once

#include <cstdint>

#include "ringloader/batch/bytes.hpp"

namespace ringloader::engine {

/// XXH64. To cover several pieces, pass the checksum of those before as the seed.
std::uint64_t checksum(ByteSpan bytes, std::uint64_t seed = 0);

/// The checksum of all that comes before a structure's last member, which is to hold it.
template <typename T>
std::uint64_t checksum_of_fields(const T& fields) {
  return checksum(std::as_bytes(std::span(&fields, 1)).first(sizeof(T) - sizeof(std::uint64_t)));
}

}  // namespace ringloader::engine
