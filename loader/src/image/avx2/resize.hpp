// The two passes of a resize, with AVX2.
#pragma once

#include "vectors.hpp"

namespace ringloader::image::avx2 {

// Eight weighted sums. A weight is too wide for the fast multiplier, so each half has its own sum.
struct Sums {
  __m256i high = _mm256_setzero_si256();
  __m256i low = _mm256_set1_epi32(1 << (kWeightBits - 1));

  // Each 32 bits of the arguments hold two taps.
  void add(__m256i inputs, __m256i high_weights, __m256i low_weights) {
    high = _mm256_add_epi32(high, _mm256_madd_epi16(inputs, high_weights));
    low = _mm256_add_epi32(low, _mm256_madd_epi16(inputs, low_weights));
  }

  __m256i whole() const {
    return _mm256_srai_epi32(_mm256_add_epi32(_mm256_slli_epi32(high, kLowBits), low), kWeightBits);
  }
};

inline __m256i to_bytes(const Sums& a, const Sums& b, const Sums& c, const Sums& d) {
  return _mm256_packus_epi16(_mm256_packs_epi32(a.whole(), b.whole()),
                             _mm256_packs_epi32(c.whole(), d.whole()));
}

// Computes the outputs from `x` to `x + 8`, four rows at a time. One load holds a pair of taps for
// `kShared` outputs, which are four or eight, so their inputs must begin within 15 bytes.
template <int kShared, int kPairs>
void resize_near_columns(Rows<const Byte> in, Rows<Byte> out, int height, const Taps& taps, int x) {
  const __m256i first = load32(taps.first + x);
  const __m256i offsets = _mm256_sub_epi32(
      first, kShared == 8 ? _mm256_set1_epi32(taps.first[x]) : _mm256_shuffle_epi32(first, 0));
  const __m256i order = _mm256_add_epi32(_mm256_or_si256(offsets, _mm256_slli_epi32(offsets, 16)),
                                         _mm256_set1_epi32(static_cast<int>(0x80018000)));
  const std::ptrdiff_t upper = taps.first[x + 4] - taps.first[x], stride = taps.stride;
  const std::ptrdiff_t pairs = kPairs != 0 ? kPairs : taps.most / 2;
  const std::int32_t *high = taps.high + x, *low = taps.low + x;
  const Byte* inputs = in.data + taps.first[x];
  for (int next = 0; next < height; next += 4) {
    const int y = next + 4 <= height ? next : height - 4;
    Sums a, b, c, d;
    for (std::ptrdiff_t pair = 0; pair < pairs; ++pair) {
      const __m256i highs = load32(high + pair * stride), lows = load32(low + pair * stride);
      const auto add_row = [&](Sums& sums, int row) {
        const Byte* at = inputs + y * in.stride + row * in.stride + 2 * pair;
        const __m256i bytes =
            kShared == 8 ? in_both_halves(load16(at)) : load_halves(at, at + upper);
        sums.add(_mm256_shuffle_epi8(bytes, order), highs, lows);
      };
      add_row(a, 0), add_row(b, 1), add_row(c, 2), add_row(d, 3);
    }
    const __m256i bytes = to_bytes(a, b, c, d);
    const __m128i left = _mm256_castsi256_si128(bytes), right = _mm256_extracti128_si256(bytes, 1);
    Byte* at = out.data + y * out.stride + x;
    store_apart(at, at + out.stride, _mm_unpacklo_epi32(left, right));
    store_apart(at + 2 * out.stride, at + 3 * out.stride, _mm_unpackhi_epi32(left, right));
  }
}

// The same for inputs that lie further apart. Each output loads 16 taps of its own.
inline void resize_far_columns(Rows<const Byte> in, Rows<Byte> out, int height, const Taps& taps,
                               int x) {
  const __m256i first_pair =
      in_both_halves(_mm_setr_epi8(0, -1, 1, -1, 4, -1, 5, -1, 8, -1, 9, -1, 12, -1, 13, -1));
  const __m256i second_pair = _mm256_add_epi16(first_pair, _mm256_set1_epi16(2));
  for (int y = 0; y < height; ++y) {
    Sums sums;
    for (int tap = 0; tap < taps.most; tap += 16) {
      const Byte* row = in.data + y * in.stride + tap;
      const auto load_output = [&](int output) {
        return load_halves(row + taps.first[x + output], row + taps.first[x + output + 4]);
      };
      const Four quads = transpose(load_output(0), load_output(1), load_output(2), load_output(3));
      for (int pair = 0; pair < 8; ++pair) {
        if (tap + 2 * pair >= taps.most) break;
        const std::ptrdiff_t at = (tap / 2 + pair) * taps.stride + x;
        sums.add(_mm256_shuffle_epi8(quads.of[pair / 2], pair % 2 == 0 ? first_pair : second_pair),
                 load32(taps.high + at), load32(taps.low + at));
      }
    }
    const __m256i bytes = to_bytes(sums, sums, sums, sums);
    _mm_storel_epi64(
        reinterpret_cast<__m128i*>(out.data + y * out.stride + x),
        _mm_unpacklo_epi32(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1)));
  }
}

inline void resize_horizontally(Rows<const Byte> in, Rows<Byte> out, int height, const Taps& taps) {
  const auto resize_nearest = taps.most == 2   ? resize_near_columns<8, 1>
                              : taps.most == 4 ? resize_near_columns<8, 2>
                              : taps.most == 6 ? resize_near_columns<8, 3>
                                               : resize_near_columns<8, 0>;
  for (int x = 0; x < taps.outputs; x += 8) {
    const int* first = taps.first + x;
    if (height < 4 || first[3] - first[0] >= 15 || first[7] - first[4] >= 15) {
      resize_far_columns(in, out, height, taps, x);
    } else if (first[7] - first[0] >= 15) {
      resize_near_columns<4, 0>(in, out, height, taps, x);
    } else {
      resize_nearest(in, out, height, taps, x);
    }
  }
}

template <int kPairs>
void resize_row(Rows<const Byte> in, Byte* out, int width, const Taps& taps, int y) {
  const std::ptrdiff_t count = taps.count[y], stride = taps.stride;
  const std::ptrdiff_t pairs = kPairs != 0 ? kPairs : (count + 1) / 2;
  const std::int32_t *high = taps.high + y, *low = taps.low + y;
  const Byte* inputs = in.data + taps.first[y] * in.stride;
  const __m256i zero = _mm256_setzero_si256();
  for (int x = 0; x < width; x += 32) {
    Sums a, b, c, d;
    for (std::ptrdiff_t pair = 0; pair < pairs; ++pair) {
      const Byte* row = inputs + 2 * pair * in.stride + x;
      const __m256i upper = load32(row);
      const __m256i lower = load32(2 * pair + 1 < count ? row + in.stride : row);
      const __m256i left = _mm256_unpacklo_epi8(upper, lower);
      const __m256i right = _mm256_unpackhi_epi8(upper, lower);
      const __m256i highs = _mm256_set1_epi32(high[pair * stride]);
      const __m256i lows = _mm256_set1_epi32(low[pair * stride]);
      a.add(_mm256_unpacklo_epi8(left, zero), highs, lows);
      b.add(_mm256_unpackhi_epi8(left, zero), highs, lows);
      c.add(_mm256_unpacklo_epi8(right, zero), highs, lows);
      d.add(_mm256_unpackhi_epi8(right, zero), highs, lows);
    }
    store32(out + x, to_bytes(a, b, c, d));
  }
}

inline void resize_vertically(Rows<const Byte> in, Rows<Byte> out, int width, const Taps& taps) {
  for (int y = 0; y < taps.outputs; ++y) {
    const int count = taps.count[y];
    const auto resize = count <= 2   ? resize_row<1>
                        : count <= 4 ? resize_row<2>
                        : count <= 6 ? resize_row<3>
                                     : resize_row<0>;
    resize(in, out.data + y * out.stride, width, taps, y);
  }
}

}  // namespace ringloader::image::avx2
