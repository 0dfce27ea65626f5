// The AVX2 kernels that move values, and compute none.
#pragma once

#include <cstring>

#include "vectors.hpp"

namespace ringloader::image::avx2 {

// The shuffle that sorts the bytes of four pixels by channel.
template <char kBytes>
__m128i by_channel() {
  constexpr char k1 = kBytes, k2 = 2 * kBytes, k3 = 3 * kBytes;
  return _mm_setr_epi8(0, k1, k2, k3, 1, k1 + 1, k2 + 1, k3 + 1, 2, k1 + 2, k2 + 2, k3 + 2, 0, 0, 0,
                       0);
}

// The last 32 pixels overlap those before, so that nothing is read beyond the row.
template <std::ptrdiff_t kBytes>
void split_pixels(const Byte* pixels, std::ptrdiff_t ahead, Rgb out, int width) {
  constexpr char kSpare = 16 - 4 * kBytes;
  const __m256i order = in_both_halves(by_channel<kBytes>());
  const __m256i last_order = _mm256_add_epi8(order, _mm256_set1_epi8(kSpare));
  for (int next = 0; next < width; next += 32) {
    const int x = next + 32 <= width ? next : width - 32;
    prefetch(pixels + x * kBytes, ahead);
    prefetch(pixels + x * kBytes, ahead + 64);
    const auto gather = [&](std::ptrdiff_t offset, __m256i by) {
      const Byte* at = pixels + x * kBytes + offset;
      return _mm256_shuffle_epi8(load_halves(at, at + 16 * kBytes), by);
    };
    const Four channels =
        transpose(gather(0, order), gather(4 * kBytes, order), gather(8 * kBytes, order),
                  gather(12 * kBytes - kSpare, last_order));
    store32(out.red + x, channels.of[0]);
    store32(out.green + x, channels.of[1]);
    store32(out.blue + x, channels.of[2]);
  }
}

// The same for a row of 8 to 31 pixels, as a crop of a thumbnail has.
template <std::ptrdiff_t kBytes>
void split_few_pixels(const Byte* pixels, Rgb out, int width) {
  const __m128i order = by_channel<kBytes>();
  const __m128i last_order = _mm_add_epi8(order, _mm_set1_epi8(16 - 4 * kBytes));
  for (int next = 0; next < width; next += 8) {
    const int x = next + 8 <= width ? next : width - 8;
    const __m128i left = _mm_shuffle_epi8(load16(pixels + x * kBytes), order);
    const __m128i right = _mm_shuffle_epi8(load16(pixels + (x + 8) * kBytes - 16), last_order);
    store_apart(out.red + x, out.green + x, _mm_unpacklo_epi32(left, right));
    _mm_storel_epi64(reinterpret_cast<__m128i*>(out.blue + x), _mm_unpackhi_epi32(left, right));
  }
}

inline void split(const Byte* pixels, int pixel_bytes, std::ptrdiff_t ahead, Rgb out, int width) {
  if (width < 8) return kPortableKernels.split(pixels, pixel_bytes, ahead, out, width);
  if (width < 32)
    return (pixel_bytes == 3 ? split_few_pixels<3> : split_few_pixels<4>)(pixels, out, width);
  (pixel_bytes == 3 ? split_pixels<3> : split_pixels<4>)(pixels, ahead, out, width);
}

inline void merge(Rgb in, Byte* pixels, int width) {
  const __m256i order =
      in_both_halves(_mm_setr_epi8(0, 4, 8, 1, 5, 9, 2, 6, 10, 3, 7, 11, 0, 0, 0, 0));
  int x = 0;
  // Each store has four bytes too many, which the next two pixels overwrite.
  for (; x + 34 <= width; x += 32, pixels += 96) {
    const __m256i blue = load32(in.blue + x);
    Four quads = transpose(load32(in.red + x), load32(in.green + x), blue, blue);
    for (__m256i& quad : quads.of) quad = _mm256_shuffle_epi8(quad, order);
    for (std::ptrdiff_t at = 0; at < 8; ++at) {
      const __m256i quad = quads.of[at % 4];
      _mm_storeu_si128(reinterpret_cast<__m128i*>(pixels + 12 * at),
                       at < 4 ? _mm256_castsi256_si128(quad) : _mm256_extracti128_si256(quad, 1));
    }
  }
  kPortableKernels.merge({in.red + x, in.green + x, in.blue + x}, pixels, width - x);
}

// Eight bytes, which one load fetches.
class EightValues {
 public:
  explicit EightValues(const Byte* in) { std::memcpy(&bytes_, in, 8); }

  // The element for one of them, in every lane.
  __m256 element(const std::byte* table, int which) const {
    return _mm256_broadcast_ss(reinterpret_cast<const float*>(table) + (bytes_ >> 8 * which & 255));
  }

 private:
  std::uint64_t bytes_;
};

// This is faster than the gather instruction. The target is seldom in any cache.
template <typename Element>
inline void store_elements(std::byte* out, const Element& element) {
  const auto four = [&](int first) {
    return _mm256_blend_ps(_mm256_blend_ps(element(first), element(first + 1), 0x22),
                           _mm256_blend_ps(element(first + 2), element(first + 3), 0x88), 0xCC);
  };
  prefetch(out, 2048);
  _mm256_storeu_ps(reinterpret_cast<float*>(out), _mm256_blend_ps(four(0), four(4), 0xF0));
}

inline void look_up(const Byte* in, const std::byte* table, std::byte* out, int width) {
  int x = 0;
  for (; x + 8 <= width; x += 8, out += 32) {
    const EightValues values(in + x);
    store_elements(out, [&](int lane) { return values.element(table, lane); });
  }
  if (x < width) kPortableKernels.look_up(in + x, table, out, width - x);
}

inline void look_up_pixels(Rgb in, const std::byte* tables, std::byte* out, int width) {
  int x = 0;
  for (; x + 8 <= width; x += 8, out += 96) {
    const EightValues red(in.red + x), green(in.green + x), blue(in.blue + x);
    const auto element = [&](int at) {
      return at % 3 == 0   ? red.element(tables, at / 3)
             : at % 3 == 1 ? green.element(tables + 1024, at / 3)
                           : blue.element(tables + 2048, at / 3);
    };
    store_elements(out, element);
    store_elements(out + 32, [&](int lane) { return element(8 + lane); });
    store_elements(out + 64, [&](int lane) { return element(16 + lane); });
  }
  kPortableKernels.look_up_pixels({in.red + x, in.green + x, in.blue + x}, tables, out, width - x);
}

inline void reverse(const Byte* in, Byte* out, int width) {
  if (width < 32) return kPortableKernels.reverse(in, out, width);
  const __m256i order =
      in_both_halves(_mm_setr_epi8(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0));
  for (int next = 0; next < width; next += 32) {
    const int x = next + 32 <= width ? next : width - 32;
    const Byte* end = in + width - x;
    store32(out + x, _mm256_shuffle_epi8(load_halves(end - 16, end - 32), order));
  }
}

}  // namespace ringloader::image::avx2
