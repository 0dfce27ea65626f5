#pragma once

#include <optional>

#include "kernels.hpp"

namespace ringloader::image {

/// Pillow's blend, which works in floats. Nearly every factor is near a fixed-point one that gives
/// the same bytes for all inputs, and then this uses the faster kernel.
class Blend {
 public:
  Blend(const Kernels& kernels, float factor);

  void operator()(Byte* row, const Byte* base, int width) const {
    fixed_ ? kernels_.blend_fixed(row, base, *fixed_, width)
           : kernels_.blend(row, base, factor_, width);
  }

 private:
  const Kernels& kernels_;
  float factor_;
  std::optional<FixedFactor> fixed_;
};

}  // namespace ringloader::image
