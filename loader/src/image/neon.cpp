#include <arm_neon.h>

#include <algorithm>
#include <cstring>

#include "float_kernels.hpp"
#include "kernels.hpp"
#include "look_up.hpp"

namespace ringloader::image {
namespace neon {
namespace {

struct Floats {
  static constexpr int kLanes = 4;
  float32x4_t lanes;

  Floats(float32x4_t numbers) : lanes(numbers) {}
  Floats(float number) : lanes(vdupq_n_f32(number)) {}
  static Floats load(const Byte* in) {
    return vcvtq_f32_u32(vmovl_u16(vget_low_u16(vmovl_u8(vld1_u8(in)))));
  }

  friend void store(Byte* out, Floats a) {
    const uint16x4_t words = vqmovun_s32(vcvtq_s32_f32(a.lanes));
    const uint8x8_t bytes = vqmovn_u16(vcombine_u16(words, words));
    const std::uint32_t four = vget_lane_u32(vreinterpret_u32_u8(bytes), 0);
    std::memcpy(out, &four, 4);
  }
  friend Floats operator+(Floats a, Floats b) { return vaddq_f32(a.lanes, b.lanes); }
  friend Floats operator-(Floats a, Floats b) { return vsubq_f32(a.lanes, b.lanes); }
  friend Floats operator*(Floats a, Floats b) { return vmulq_f32(a.lanes, b.lanes); }
  friend Floats operator/(Floats a, Floats b) { return vdivq_f32(a.lanes, b.lanes); }
  friend uint32x4_t operator==(Floats a, Floats b) { return vceqq_f32(a.lanes, b.lanes); }
  friend uint32x4_t operator<(Floats a, Floats b) { return vcltq_f32(a.lanes, b.lanes); }
  friend Floats min(Floats a, Floats b) { return vminq_f32(a.lanes, b.lanes); }
  friend Floats max(Floats a, Floats b) { return vmaxq_f32(a.lanes, b.lanes); }
  friend Floats select(uint32x4_t first, Floats a, Floats b) {
    return vbslq_f32(first, a.lanes, b.lanes);
  }
  friend Floats truncate(Floats a) { return vrndq_f32(a.lanes); }
};

Rgb moved(Rgb row, int x) {
  return {row.red + x, row.green + x, row.blue + x};
}

void split(const Byte* pixels, int pixel_bytes, std::ptrdiff_t ahead, Rgb out, int width) {
  int x = 0;
  const auto store_channels = [&](const auto& channels) {
    vst1q_u8(out.red + x, channels.val[0]);
    vst1q_u8(out.green + x, channels.val[1]);
    vst1q_u8(out.blue + x, channels.val[2]);
  };
  for (; x + 16 <= width; x += 16, pixels += std::ptrdiff_t{16} * pixel_bytes) {
    pixel_bytes == 3 ? store_channels(vld3q_u8(pixels)) : store_channels(vld4q_u8(pixels));
  }
  kPortableKernels.split(pixels, pixel_bytes, ahead, moved(out, x), width - x);
}

void merge(Rgb in, Byte* pixels, int width) {
  int x = 0;
  for (; x + 16 <= width; x += 16, pixels += 48) {
    const uint8x16x3_t channels{
        {vld1q_u8(in.red + x), vld1q_u8(in.green + x), vld1q_u8(in.blue + x)}};
    vst3q_u8(pixels, channels);
  }
  kPortableKernels.merge(moved(in, x), pixels, width - x);
}

void reverse(const Byte* in, Byte* out, int width) {
  for (; width >= 16; width -= 16, out += 16) {
    const uint8x16_t halves = vrev64q_u8(vld1q_u8(in + width - 16));
    vst1q_u8(out, vextq_u8(halves, halves, 8));
  }
  kPortableKernels.reverse(in, out, width);
}

int16x8_t to_words(uint8x8_t bytes) {
  return vreinterpretq_s16_u16(vmovl_u8(bytes));
}

// Eight weighted sums.
struct Sums {
  int32x4_t left = vdupq_n_s32(1 << (kWeightBits - 1));
  int32x4_t right = left;

  void add(uint8x8_t inputs, int32x4_t left_weights, int32x4_t right_weights) {
    const int16x8_t words = to_words(inputs);
    left = vmlaq_s32(left, vmovl_s16(vget_low_s16(words)), left_weights);
    right = vmlaq_s32(right, vmovl_high_s16(words), right_weights);
  }

  uint8x8_t bytes() const {
    const int16x8_t upper = vcombine_s16(vshrn_n_s32(left, 16), vshrn_n_s32(right, 16));
    return vqshrun_n_s16(upper, kWeightBits - 16);
  }
};

// Computes the outputs from `x` to `x + 8`. One load holds a tap for four of them if their inputs
// begin within 16 bytes.
void resize_columns(Rows<const Byte> in, Rows<Byte> out, int height, const Taps& taps, int x) {
  const int* first = taps.first + x;
  const bool is_near = first[3] - first[0] < 16 && first[7] - first[4] < 16;
  Byte offsets[8];
  for (int lane = 0; lane < 8; ++lane) {
    offsets[lane] = static_cast<Byte>(first[lane] - first[lane / 4 * 4] + lane / 4 * 16);
  }
  const uint8x8_t order = vld1_u8(offsets);
  const auto inputs_at = [&](const Byte* row) {
    if (is_near) {
      const uint8x16x2_t halves{{vld1q_u8(row + first[0]), vld1q_u8(row + first[4])}};
      return vqtbl2_u8(halves, order);
    }
    std::uint64_t bytes = 0;
    for (int lane = 0; lane < 8; ++lane) bytes |= std::uint64_t{row[first[lane]]} << 8 * lane;
    return vcreate_u8(bytes);
  };
  for (int y = 0; y < height; y += 2) {
    const int next = std::min(y + 1, height - 1);
    Sums upper, lower;
    for (int tap = 0; tap < taps.most; ++tap) {
      const std::int32_t* weights = taps.weights + tap * taps.stride + x;
      const int32x4_t left = vld1q_s32(weights), right = vld1q_s32(weights + 4);
      upper.add(inputs_at(in.data + y * in.stride + tap), left, right);
      lower.add(inputs_at(in.data + next * in.stride + tap), left, right);
    }
    vst1_u8(out.data + y * out.stride + x, upper.bytes());
    vst1_u8(out.data + next * out.stride + x, lower.bytes());
  }
}

void resize_horizontally(Rows<const Byte> in, Rows<Byte> out, int height, const Taps& taps) {
  for (int x = 0; x < taps.outputs; x += 8) resize_columns(in, out, height, taps, x);
}

void resize_vertically(Rows<const Byte> in, Rows<Byte> out, int width, const Taps& taps) {
  for (int y = 0; y < taps.outputs; ++y) {
    const Byte* inputs = in.data + taps.first[y] * in.stride;
    const int count = taps.count[y];
    for (int x = 0; x < width; x += 16) {
      Sums left, right;
      for (int tap = 0; tap < count; ++tap) {
        const uint8x16_t bytes = vld1q_u8(inputs + tap * in.stride + x);
        const int32x4_t weight = vdupq_n_s32(taps.weights[tap * taps.stride + y]);
        left.add(vget_low_u8(bytes), weight, weight);
        right.add(vget_high_u8(bytes), weight, weight);
      }
      vst1q_u8(out.data + y * out.stride + x, vcombine_u8(left.bytes(), right.bytes()));
    }
  }
}

void to_grey(Rgb in, Byte* grey, int width) {
  const auto weigh = [](uint16x4_t red, uint16x4_t green, uint16x4_t blue) {
    const uint32x4_t sum = vmlal_n_u16(vmull_n_u16(red, kRedInGrey), green, kGreenInGrey);
    return vrshrn_n_u32(vmlal_n_u16(sum, blue, kBlueInGrey), 16);
  };
  for (int x = 0; x < width; x += 8) {
    const uint16x8_t red = vmovl_u8(vld1_u8(in.red + x));
    const uint16x8_t green = vmovl_u8(vld1_u8(in.green + x));
    const uint16x8_t blue = vmovl_u8(vld1_u8(in.blue + x));
    const uint16x4_t left = weigh(vget_low_u16(red), vget_low_u16(green), vget_low_u16(blue));
    const uint16x4_t right = weigh(vget_high_u16(red), vget_high_u16(green), vget_high_u16(blue));
    vst1_u8(grey + x, vmovn_u16(vcombine_u16(left, right)));
  }
}

std::uint64_t sum(const Byte* row, int width) {
  std::uint64_t total = 0;
  for (; width >= 16; width -= 16, row += 16) total += vaddlvq_u8(vld1q_u8(row));
  return total + kPortableKernels.sum(row, width);
}

void blend_fixed(Byte* row, const Byte* base, FixedFactor factor, int width) {
  for (int x = 0; x < width; x += 8) {
    const int16x8_t from = to_words(vld1_u8(base + x));
    const int16x8_t distance = vsubq_s16(to_words(vld1_u8(row + x)), from);
    const int16x8_t doubled = vqdmulhq_n_s16(distance, factor.fraction);
    vst1_u8(row + x,
            vqmovun_s16(vsraq_n_s16(vmlaq_n_s16(from, distance, factor.whole), doubled, 1)));
  }
}

}  // namespace
}  // namespace neon

// NEON cannot gather from a table of this size, so the lookups are the portable ones.
constinit const Kernels kNeonKernels{
    .name = "neon",
    .split = neon::split,
    .merge = neon::merge,
    .look_up = look_up_channel<4>,
    .look_up_pixels = look_up_pixels<4>,
    .normalise = in_floats::normalise<neon::Floats>,
    .reverse = neon::reverse,
    .resize_horizontally = neon::resize_horizontally,
    .resize_vertically = neon::resize_vertically,
    .to_grey = neon::to_grey,
    .sum = neon::sum,
    .blend = in_floats::blend<neon::Floats>,
    .blend_fixed = neon::blend_fixed,
    .shift_hue = in_floats::shift_hue<neon::Floats>,
};

}  // namespace ringloader::image
