#include <algorithm>
#include <numeric>

#include "float_kernels.hpp"
#include "kernels.hpp"
#include "look_up.hpp"

namespace ringloader::image {
namespace portable {
namespace {

struct Floats {
  static constexpr int kLanes = 1;
  float value;

  Floats(float number) : value(number) {}
  static Floats load(const Byte* in) { return static_cast<float>(*in); }

  friend void store(Byte* out, Floats a) { *out = static_cast<Byte>(std::max(a.value, 0.0F)); }
  friend Floats operator+(Floats a, Floats b) { return a.value + b.value; }
  friend Floats operator-(Floats a, Floats b) { return a.value - b.value; }
  friend Floats operator*(Floats a, Floats b) { return a.value * b.value; }
  friend Floats operator/(Floats a, Floats b) { return a.value / b.value; }
  friend bool operator==(Floats a, Floats b) { return a.value == b.value; }
  friend bool operator<(Floats a, Floats b) { return a.value < b.value; }
  friend Floats min(Floats a, Floats b) { return std::min(a.value, b.value); }
  friend Floats max(Floats a, Floats b) { return std::max(a.value, b.value); }
  friend Floats select(bool first, Floats a, Floats b) { return first ? a : b; }
  friend Floats truncate(Floats a) { return static_cast<float>(static_cast<int>(a.value)); }
};

void split(const Byte* pixels, int pixel_bytes, std::ptrdiff_t /*ahead*/, Rgb out, int width) {
  for (int x = 0; x < width; ++x, pixels += pixel_bytes) {
    out.red[x] = pixels[0];
    out.green[x] = pixels[1];
    out.blue[x] = pixels[2];
  }
}

void merge(Rgb in, Byte* pixels, int width) {
  for (int x = 0; x < width; ++x, pixels += 3) {
    pixels[0] = in.red[x];
    pixels[1] = in.green[x];
    pixels[2] = in.blue[x];
  }
}

void reverse(const Byte* in, Byte* out, int width) {
  std::reverse_copy(in, in + width, out);
}

constexpr std::int32_t kHalf = 1 << (kWeightBits - 1);

Byte to_byte(std::int32_t sum) {
  return static_cast<Byte>(std::clamp(sum >> kWeightBits, 0, 255));
}

void resize_horizontally(Rows<const Byte> in, Rows<Byte> out, int height, const Taps& given) {
  const Taps taps = given;  // The compiler knows that no store changes a copy.
  for (int y = 0; y < height; ++y) {
    for (int x = 0; x < taps.outputs; ++x) {
      const Byte* inputs = in.data + y * in.stride + taps.first[x];
      std::int32_t sum = kHalf;
      for (int tap = 0; tap < taps.most; ++tap) {
        sum += inputs[tap] * taps.weights[tap * taps.stride + x];
      }
      out.data[y * out.stride + x] = to_byte(sum);
    }
  }
}

void resize_vertically(Rows<const Byte> in, Rows<Byte> out, int width, const Taps& taps) {
  for (int y = 0; y < taps.outputs; ++y) {
    for (int x = 0; x < width; x += kRowSlack) {
      std::int32_t sums[kRowSlack];
      std::fill_n(sums, kRowSlack, kHalf);
      for (int tap = 0; tap < taps.count[y]; ++tap) {
        const Byte* inputs = in.data + (taps.first[y] + tap) * in.stride + x;
        const std::int32_t weight = taps.weights[tap * taps.stride + y];
        for (int lane = 0; lane < kRowSlack; ++lane) sums[lane] += inputs[lane] * weight;
      }
      std::transform(sums, sums + kRowSlack, out.data + y * out.stride + x, to_byte);
    }
  }
}

void to_grey(Rgb in, Byte* grey, int width) {
  for (int x = 0; x < width; ++x) {
    const int sum = in.red[x] * kRedInGrey + in.green[x] * kGreenInGrey + in.blue[x] * kBlueInGrey;
    grey[x] = static_cast<Byte>((sum + 0x8000) >> 16);
  }
}

void blend_fixed(Byte* row, const Byte* base, FixedFactor factor, int width) {
  for (int x = 0; x < width; ++x) {
    const auto distance = static_cast<std::int16_t>(row[x] - base[x]);
    const auto value = static_cast<std::int16_t>(base[x] + distance * factor.whole +
                                                 (distance * factor.fraction >> 16));
    row[x] = static_cast<Byte>(std::clamp<std::int16_t>(value, 0, 255));
  }
}

std::uint64_t sum(const Byte* row, int width) {
  return std::accumulate(row, row + width, std::uint64_t{0});
}

}  // namespace
}  // namespace portable

constinit const Kernels kPortableKernels{
    .name = "portable",
    .split = portable::split,
    .merge = portable::merge,
    .look_up = look_up_channel<4>,
    .look_up_pixels = look_up_pixels<4>,
    .normalise = in_floats::normalise<portable::Floats>,
    .reverse = portable::reverse,
    .resize_horizontally = portable::resize_horizontally,
    .resize_vertically = portable::resize_vertically,
    .to_grey = portable::to_grey,
    .sum = portable::sum,
    .blend = in_floats::blend<portable::Floats>,
    .blend_fixed = portable::blend_fixed,
    .shift_hue = in_floats::shift_hue<portable::Floats>,
};

}  // namespace ringloader::image
