#include "blend.hpp"

#include <cmath>

namespace ringloader::image {
namespace {

// Tries every distance from the base. Adding the base rounds a sum below 256 by less than 2^-16, so
// a product that is further than that below the next whole number keeps its whole part.
bool gives_same_bytes(float factor, FixedFactor fixed) {
  constexpr float kBelowOne = 1 - 0x1p-16F;
  int differences = 0;
  for (int distance = -255; distance <= 255; ++distance) {
    const int whole = distance * fixed.whole + (distance * fixed.fraction >> 16);
    const float rest = factor * static_cast<float>(distance) - static_cast<float>(whole);
    differences += static_cast<int>(rest < 0) + static_cast<int>(rest > kBelowOne);
  }
  return differences == 0;
}

}  // namespace

Blend::Blend(const Kernels& kernels, float factor) : kernels_(kernels), factor_(factor) {
  if (std::abs(factor) > 100) return;  // The products would not fit 16 bits.
  const auto below = static_cast<int>(std::floor(factor * 65536));
  for (const int scaled : {below, below + 1}) {
    const FixedFactor fixed{static_cast<std::int16_t>((scaled + 0x8000) >> 16),
                            static_cast<std::int16_t>(scaled)};
    if (!fixed_ && gives_same_bytes(factor, fixed)) fixed_ = fixed;
  }
}

}  // namespace ringloader::image
