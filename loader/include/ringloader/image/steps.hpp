// What can be done to an image. Each step gives the bytes that Pillow gives. Steps draw nothing:
// the caller has chosen their parameters.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <variant>

#include "ringloader/image/pixels.hpp"

namespace ringloader::image {

/// Any part of the region that lies outside the image is black.
struct Crop {
  Region region;
};

/// These mean what they do in NumPy.
enum class PadMode { kConstant, kEdge, kReflect, kSymmetric };

struct Pad {
  int left = 0;
  int top = 0;
  int right = 0;
  int bottom = 0;
  PadMode mode = PadMode::kConstant;
  std::array<std::uint8_t, 3> fill{};
};

/// These have Pillow's numbers.
enum class Filter { kNearest, kLanczos, kBilinear, kBicubic, kBox, kHamming };

struct Resize {
  int width = 0;
  int height = 0;
  Filter filter = Filter::kBilinear;
  /// Each pass rounds to bytes, so their order shows. Pillow's order depends on its version.
  bool vertical_first = false;
};

struct FlipLeftRight {};
struct FlipTopBottom {};

/// A factor of 1 changes nothing, and 0 gives black.
struct Brightness {
  float factor = 1;
};

/// A factor of 0 gives the image's mean grey.
struct Contrast {
  float factor = 1;
};

/// A factor of 0 gives each pixel's grey.
struct Saturation {
  float factor = 1;
};

/// Goes to HSV in bytes, adds to the hue, and goes back. The rounding shows even with no shift.
struct Hue {
  std::uint8_t shift = 0;
};

/// Gives each pixel's grey, in one channel or in three.
struct Grayscale {
  int channels = 1;
};

using Step = std::variant<Crop, Pad, Resize, FlipLeftRight, FlipTopBottom, Brightness, Contrast,
                          Saturation, Hue, Grayscale>;

/// Throws std::invalid_argument if a step is invalid, or an image would be empty or too large.
Shape shape_after(Shape shape, std::span<const Step> steps);

}  // namespace ringloader::image
