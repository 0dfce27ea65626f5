#pragma once

namespace ringloader::image {

/// Turns a byte `x` into the float `(x * scale + x * fine_scale - mean) / deviation`. Two products
/// can round as a division by 255 does, in less time.
struct Normalisation {
  float scale;
  float fine_scale;
  float mean;
  float deviation;
};

}  // namespace ringloader::image
