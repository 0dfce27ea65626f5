#include "ringloader/image/steps.hpp"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace ringloader::image {
namespace {

// Pillow passes sizes as floats, which are exact up to here. Sums of a few also fit an int.
constexpr int kLongestSide = 1 << 24;

void require(bool holds, const char* otherwise) {
  if (!holds) throw std::invalid_argument(otherwise);
}

Shape checked(Shape shape) {
  require(shape.channels == 1 || shape.channels == 3, "an image must have 1 or 3 channels");
  require(std::min(shape.width, shape.height) > 0, "an image must have at least one pixel");
  require(std::max(shape.width, shape.height) <= kLongestSide,
          "a side of an image may have at most 2^24 pixels");
  return shape;
}

struct ShapeAfter {
  Shape in;

  Shape operator()(const Crop& crop) const {
    const auto [least, greatest] = std::minmax(crop.region.left, crop.region.top);
    require(least >= -kLongestSide && greatest <= kLongestSide,
            "a crop must begin within 2^24 pixels of the image's corner");
    return {in.channels, crop.region.height, crop.region.width};
  }

  Shape operator()(const Pad& pad) const {
    const auto [least, greatest] = std::minmax({pad.left, pad.top, pad.right, pad.bottom});
    require(least >= 0 && greatest <= kLongestSide, "padding must be from 0 to 2^24 pixels");
    require(pad.mode >= PadMode::kConstant && pad.mode <= PadMode::kSymmetric,
            "there is no such mode of padding");
    return {in.channels, pad.top + in.height + pad.bottom, pad.left + in.width + pad.right};
  }

  Shape operator()(const Resize& resize) const {
    require(resize.filter >= Filter::kNearest && resize.filter <= Filter::kHamming,
            "there is no such filter");
    return {in.channels, resize.height, resize.width};
  }

  Shape operator()(const Grayscale& grey) const { return {grey.channels, in.height, in.width}; }

  template <typename Other>
  Shape operator()([[maybe_unused]] const Other& step) const {
    if constexpr (requires { step.factor; }) {
      require(std::isfinite(step.factor), "a factor must be finite");
    }
    return in;
  }
};

}  // namespace

Shape shape_after(Shape shape, std::span<const Step> steps) {
  checked(shape);
  for (const Step& step : steps) shape = checked(std::visit(ShapeAfter{shape}, step));
  return shape;
}

}  // namespace ringloader::image
