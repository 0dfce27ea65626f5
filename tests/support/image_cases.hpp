// Made-up images and steps, for the tests and the fuzzer. The same numbers give the same case on
// every machine.
#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <vector>

#include "ringloader/image/transform.hpp"

namespace ringloader::test {

/// Returns a number from 0 to just below its argument.
using Choose = std::function<int(int)>;

/// Its memory ends with its last pixel, so that a sanitizer sees any read beyond.
struct OwnedImage {
  image::Shape shape;
  int pixel_bytes = shape.channels;
  std::vector<std::byte> bytes =
      std::vector<std::byte>(std::size_t{1} * shape.height * shape.width * pixel_bytes);

  image::Pixels pixels() const {
    return {reinterpret_cast<const std::uint8_t*>(bytes.data()), shape, pixel_bytes,
            std::ptrdiff_t{shape.width} * pixel_bytes};
  }
};

inline void fill_with_noise(std::vector<std::byte>& bytes, std::uint32_t seed) {
  for (std::byte& byte : bytes) {
    seed = seed * 1664525 + 1013904223;
    byte = static_cast<std::byte>(seed >> 24);
  }
}

inline int any_side(const Choose& choose) {
  constexpr int kLongest[] = {4, 40, 100};
  return 1 + choose(kLongest[choose(3)]);
}

inline OwnedImage any_image(const Choose& choose) {
  const int channels = choose(4) == 0 ? 1 : 3;
  OwnedImage made{{channels, any_side(choose), any_side(choose)},
                  channels == 1 ? 1 : 3 + choose(2)};
  fill_with_noise(made.bytes, choose(256));
  return made;
}

inline image::Step any_step(const Choose& choose, image::Shape shape) {
  using namespace image;
  const auto byte = [&] { return static_cast<std::uint8_t>(choose(256)); };
  // Tenths often make a product a whole number, which only the kernel with floats gets right.
  const auto factor = [&] {
    const auto divisor = static_cast<float>(choose(2) == 0 ? 10 : 97);
    return choose(16) == 0 ? 1e30F : static_cast<float>(choose(256) - 20) / divisor;
  };
  switch (choose(12)) {
    case 0:
      return Crop{{choose(shape.width + 4) - 3, choose(shape.height + 4) - 3,
                   1 + choose(shape.width), 1 + choose(shape.height)}};
    case 1:
      return Pad{choose(9),
                 choose(9),
                 choose(9),
                 choose(9),
                 static_cast<PadMode>(choose(4)),
                 {byte(), byte(), byte()}};
    case 2:
      return FlipLeftRight{};
    case 3:
      return FlipTopBottom{};
    case 4:
      return Brightness{factor()};
    case 5:
      return Contrast{factor()};
    case 6:
      return Saturation{factor()};
    case 7:
      return Hue{byte()};
    case 8:
      return Grayscale{1 + 2 * choose(2)};
    default:
      return Resize{any_side(choose), any_side(choose), static_cast<Filter>(choose(6)),
                    choose(2) == 0};
  }
}

inline std::vector<image::Step> any_steps(const Choose& choose, image::Shape shape) {
  std::vector<image::Step> steps;
  for (int remaining = choose(6); remaining > 0; --remaining) {
    steps.push_back(any_step(choose, image::shape_after(shape, steps)));
  }
  return steps;
}

inline OwnedImage transformed(const OwnedImage& source, std::span<const image::Step> steps) {
  OwnedImage result{image::shape_after(source.shape, steps)};
  image::transform(source.pixels(), steps, {result.bytes, nullptr, true});
  return result;
}

/// The plain way: each step on the whole image, with the portable kernels.
inline OwnedImage step_by_step(const OwnedImage& source, std::span<const image::Step> steps) {
  image::use_portable_kernels(true);
  OwnedImage result = transformed(source, {});
  for (const image::Step& step : steps) result = transformed(result, {&step, 1});
  image::use_portable_kernels(false);
  return result;
}

/// Whether all steps at once, through any table into either layout, give what the plain way gives.
inline bool agrees_with_plain_way(const Choose& choose) {
  const OwnedImage source = any_image(choose);
  const std::vector<image::Step> steps = any_steps(choose, source.shape);
  const OwnedImage plain = step_by_step(source, steps);
  if (transformed(source, steps).bytes != plain.bytes) return false;

  const std::size_t size = std::size_t{1} << choose(4), channels = plain.shape.channels;
  const bool channels_last = choose(2) == 0;
  std::vector<std::byte> elements(channels * 256 * size), written(plain.bytes.size() * size);
  fill_with_noise(elements, 1);
  const image::Table table(elements, plain.shape.channels);
  image::transform(source.pixels(), steps, {written, &table, channels_last});
  for (std::size_t at = 0; at < plain.bytes.size(); ++at) {
    const std::size_t channel = at % channels,
                      value = std::to_integer<std::size_t>(plain.bytes[at]);
    const std::size_t place =
        channels_last ? at : channel * (plain.bytes.size() / channels) + at / channels;
    const std::byte* element = &elements[(channel * 256 + value) * size];
    if (!std::equal(element, element + size, &written[place * size])) return false;
  }
  return true;
}

/// Nothing if the decoder met damage.
inline std::optional<OwnedImage> decoded(image::Jpeg& jpeg, std::span<const image::Step> steps) {
  OwnedImage result{image::shape_after(jpeg.shape(), steps)};
  if (!image::transform(jpeg, steps, {result.bytes, nullptr, true})) return std::nullopt;
  return result;
}

}  // namespace ringloader::test
