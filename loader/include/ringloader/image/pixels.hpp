#pragma once

#include <cstddef>
#include <cstdint>

namespace ringloader::image {

/// An image has one channel, which is grey, or three, which are red, green and blue.
struct Shape {
  int channels = 0;
  int height = 0;
  int width = 0;

  bool operator==(const Shape&) const = default;
};

struct Region {
  int left = 0;
  int top = 0;
  int width = 0;
  int height = 0;
};

/// An image in somebody's memory, with the channels of each pixel side by side.
struct Pixels {
  const std::uint8_t* data = nullptr;
  Shape shape;
  int pixel_bytes = 0;  ///< The number of channels, or 4 where a byte follows blue, as in Pillow.
  std::ptrdiff_t row_bytes = 0;
};

}  // namespace ringloader::image
