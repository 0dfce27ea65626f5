// The inner loops, which exist once for each instruction set. They work on rows of one channel.
//
// The AVX2 kernels include this with other flags, so it may define no function: the linker could
// keep that copy, and run it on a processor without AVX2.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ringloader/image/normalisation.hpp"

namespace ringloader::image {

using Byte = std::uint8_t;

/// A kernel may read and overwrite this many bytes past the end of a row of one channel, so that it
/// needs no second loop for the last few. It keeps strictly within the caller's own memory.
inline constexpr int kRowSlack = 32;

/// Weights are fixed-point numbers with this many bits after the point.
inline constexpr int kWeightBits = 22;
/// The bits in the lower half of a weight that is split in two.
inline constexpr int kLowBits = 11;

/// One pass of a resize. Output `i` is a weighted sum of `count[i]` inputs from `first[i]` on.
struct Taps {
  int outputs;
  int most;               ///< The largest count, rounded up to an even number.
  std::ptrdiff_t stride;  ///< The outputs, rounded up to eight by repeating the last `first`.
  const int* first;       ///< It never decreases.
  const int* count;
  const std::int32_t* weights;  ///< At `tap * stride + i`, and zero beyond the count.
  /// The same weights for 16-bit multipliers. An element at `tap / 2 * stride + i` holds the halves
  /// of two taps.
  const std::int32_t* high;
  const std::int32_t* low;
};

/// The parts of red, green and blue in grey, by ITU-R 601. They add up to 2^16.
inline constexpr int kRedInGrey = 19595, kGreenInGrey = 38470, kBlueInGrey = 7471;

template <typename Element>
struct Rows {
  Element* data;
  std::ptrdiff_t stride;
};

struct Rgb {
  Byte* red;
  Byte* green;
  Byte* blue;
};

/// The number `whole + fraction / 2^16`.
struct FixedFactor {
  std::int16_t whole;
  std::int16_t fraction;
};

struct Kernels {
  const char* name;

  /// Separates pixels of three or four bytes, and prefetches those that lie `ahead` bytes on.
  void (*split)(const Byte* pixels, int pixel_bytes, std::ptrdiff_t ahead, Rgb out, int width);
  /// Makes pixels of three bytes.
  void (*merge)(Rgb in, Byte* pixels, int width);
  /// Writes the table's 4-byte element for each value.
  void (*look_up)(const Byte* in, const std::byte* table, std::byte* out, int width);
  /// The same for the three tables of a pixel, whose elements it writes side by side.
  void (*look_up_pixels)(Rgb in, const std::byte* tables, std::byte* out, int width);
  /// Writes the floats of all rows, one after another.
  void (*normalise)(Rows<const Byte> in, int width, int height, Normalisation how, std::byte* out);
  void (*reverse)(const Byte* in, Byte* out, int width);

  /// It may read up to `taps.most` bytes beyond a row's slack.
  void (*resize_horizontally)(Rows<const Byte> in, Rows<Byte> out, int height, const Taps& taps);
  void (*resize_vertically)(Rows<const Byte> in, Rows<Byte> out, int width, const Taps& taps);

  void (*to_grey)(Rgb in, Byte* grey, int width);
  std::uint64_t (*sum)(const Byte* row, int width);
  /// Multiplies each value's distance from its base.
  void (*blend)(Byte* row, const Byte* base, float factor, int width);
  /// The same in 16-bit numbers, which is several times faster. The product is rounded down.
  void (*blend_fixed)(Byte* row, const Byte* base, FixedFactor factor, int width);
  void (*shift_hue)(Rgb row, int shift, int width);
};

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kNeonKernels;

const Kernels& current_kernels();

}  // namespace ringloader::image
