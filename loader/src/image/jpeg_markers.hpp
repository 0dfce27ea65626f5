#pragma once

#include <cstdint>
#include <span>

namespace ringloader::image {

struct Markers {
  /// The file is sequential, and has one scan that runs to the end marker. Damage within such a
  /// scan is never an error for libjpeg, so the rows below a region need not be decoded to find
  /// one.
  bool are_ordinary = false;
  bool has_metadata = false;
};

Markers read_markers(std::span<const std::uint8_t> file);

}  // namespace ringloader::image
