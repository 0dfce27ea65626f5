// This file alone is compiled for AVX2, so it uses no inline function that another file has too.
#include <immintrin.h>

#include <cstring>

#include "colour.hpp"
#include "kernels.hpp"

namespace ringloader::image {
namespace avx2 {
namespace {

struct Floats {
  static constexpr int kLanes = 8;
  __m256 lanes;

  Floats(__m256 numbers) : lanes(numbers) {}
  Floats(float number) : lanes(_mm256_set1_ps(number)) {}
  static Floats load(const Byte* in) {
    const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(in));
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(bytes));
  }

  friend void store(Byte* out, Floats a) {
    const __m256i whole = _mm256_cvttps_epi32(a.lanes);
    const __m128i words =
        _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
    _mm_storel_epi64(reinterpret_cast<__m128i*>(out), _mm_packus_epi16(words, words));
  }
  friend Floats operator+(Floats a, Floats b) { return _mm256_add_ps(a.lanes, b.lanes); }
  friend Floats operator-(Floats a, Floats b) { return _mm256_sub_ps(a.lanes, b.lanes); }
  friend Floats operator*(Floats a, Floats b) { return _mm256_mul_ps(a.lanes, b.lanes); }
  friend Floats operator/(Floats a, Floats b) { return _mm256_div_ps(a.lanes, b.lanes); }
  friend __m256 operator==(Floats a, Floats b) {
    return _mm256_cmp_ps(a.lanes, b.lanes, _CMP_EQ_OQ);
  }
  friend __m256 operator<(Floats a, Floats b) {
    return _mm256_cmp_ps(a.lanes, b.lanes, _CMP_LT_OQ);
  }
  friend Floats min(Floats a, Floats b) { return _mm256_min_ps(a.lanes, b.lanes); }
  friend Floats max(Floats a, Floats b) { return _mm256_max_ps(a.lanes, b.lanes); }
  friend Floats select(__m256 first, Floats a, Floats b) {
    return _mm256_blendv_ps(b.lanes, a.lanes, first);
  }
  friend Floats truncate(Floats a) { return _mm256_round_ps(a.lanes, _MM_FROUND_TRUNC); }
};

__m256i load32(const void* in) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(in));
}

__m128i load16(const void* in) {
  return _mm_loadu_si128(static_cast<const __m128i*>(in));
}

__m256i load_halves(const void* lower, const void* upper) {
  return _mm256_inserti128_si256(_mm256_castsi128_si256(load16(lower)), load16(upper), 1);
}

void store32(void* out, __m256i bytes) {
  _mm256_storeu_si256(static_cast<__m256i*>(out), bytes);
}

__m256i in_both_halves(__m128i half) {
  return _mm256_broadcastsi128_si256(half);
}

// The address need not be valid.
void prefetch(const void* from, std::ptrdiff_t ahead) {
  const std::uintptr_t address =
      reinterpret_cast<std::uintptr_t>(from) + static_cast<std::uintptr_t>(ahead);
  _mm_prefetch(reinterpret_cast<const char*>(address), _MM_HINT_T0);
}

struct Four {
  __m256i of[4];
};

// Transposes 4x4 numbers of 32 bits, in each half.
inline Four transpose(__m256i a, __m256i b, __m256i c, __m256i d) {
  const __m256i ab_low = _mm256_unpacklo_epi32(a, b), ab_high = _mm256_unpackhi_epi32(a, b);
  const __m256i cd_low = _mm256_unpacklo_epi32(c, d), cd_high = _mm256_unpackhi_epi32(c, d);
  return {{_mm256_unpacklo_epi64(ab_low, cd_low), _mm256_unpackhi_epi64(ab_low, cd_low),
           _mm256_unpacklo_epi64(ab_high, cd_high), _mm256_unpackhi_epi64(ab_high, cd_high)}};
}

// The last 32 pixels overlap those before, so that nothing is read beyond the row.
template <std::ptrdiff_t kBytes>
void split_pixels(const Byte* pixels, std::ptrdiff_t ahead, Rgb out, int width) {
  constexpr char k1 = kBytes, k2 = 2 * kBytes, k3 = 3 * kBytes, kSpare = 16 - 4 * kBytes;
  const __m256i order = in_both_halves(_mm_setr_epi8(0, k1, k2, k3, 1, k1 + 1, k2 + 1, k3 + 1, 2,
                                                     k1 + 2, k2 + 2, k3 + 2, 0, 0, 0, 0));
  const __m256i last_order = _mm256_add_epi8(order, _mm256_set1_epi8(kSpare));
  for (int next = 0; next < width; next += 32) {
    const int x = next + 32 <= width ? next : width - 32;
    prefetch(pixels + x * kBytes, ahead);
    prefetch(pixels + x * kBytes, ahead + 64);
    const auto gather = [&](std::ptrdiff_t offset, __m256i by) {
      const Byte* at = pixels + x * kBytes + offset;
      return _mm256_shuffle_epi8(load_halves(at, at + 16 * kBytes), by);
    };
    const Four channels = transpose(gather(0, order), gather(k1 * 4, order), gather(k2 * 4, order),
                                    gather(k3 * 4 - kSpare, last_order));
    store32(out.red + x, channels.of[0]);
    store32(out.green + x, channels.of[1]);
    store32(out.blue + x, channels.of[2]);
  }
}

void split(const Byte* pixels, int pixel_bytes, std::ptrdiff_t ahead, Rgb out, int width) {
  if (width < 32) return kPortableKernels.split(pixels, pixel_bytes, ahead, out, width);
  (pixel_bytes == 3 ? split_pixels<3> : split_pixels<4>)(pixels, ahead, out, width);
}

void merge(Rgb in, Byte* pixels, int width) {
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

void look_up(const Byte* in, const std::byte* table, std::byte* out, int width) {
  int x = 0;
  for (; x + 8 <= width; x += 8, out += 32) {
    const EightValues values(in + x);
    store_elements(out, [&](int lane) { return values.element(table, lane); });
  }
  if (x < width) kPortableKernels.look_up(in + x, table, out, width - x);
}

void look_up_pixels(Rgb in, const std::byte* tables, std::byte* out, int width) {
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

void reverse(const Byte* in, Byte* out, int width) {
  if (width < 32) return kPortableKernels.reverse(in, out, width);
  const __m256i order =
      in_both_halves(_mm_setr_epi8(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0));
  for (int next = 0; next < width; next += 32) {
    const int x = next + 32 <= width ? next : width - 32;
    const Byte* end = in + width - x;
    store32(out + x, _mm256_shuffle_epi8(load_halves(end - 16, end - 32), order));
  }
}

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
    const auto store_rows = [&](int row, __m128i two) {
      Byte* at = out.data + y * out.stride + row * out.stride + x;
      _mm_storel_epi64(reinterpret_cast<__m128i*>(at), two);
      _mm_storeh_pi(reinterpret_cast<__m64*>(at + out.stride), _mm_castsi128_ps(two));
    };
    store_rows(0, _mm_unpacklo_epi32(left, right));
    store_rows(2, _mm_unpackhi_epi32(left, right));
  }
}

// The same for inputs that lie further apart. Each output loads 16 taps of its own.
void resize_far_columns(Rows<const Byte> in, Rows<Byte> out, int height, const Taps& taps, int x) {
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

void resize_horizontally(Rows<const Byte> in, Rows<Byte> out, int height, const Taps& taps) {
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

void resize_vertically(Rows<const Byte> in, Rows<Byte> out, int width, const Taps& taps) {
  for (int y = 0; y < taps.outputs; ++y) {
    const int count = taps.count[y];
    const auto resize = count <= 2   ? resize_row<1>
                        : count <= 4 ? resize_row<2>
                        : count <= 6 ? resize_row<3>
                                     : resize_row<0>;
    resize(in, out.data + y * out.stride, width, taps, y);
  }
}

// Gives `compute` the bytes of each argument as 16-bit numbers, and packs its results.
template <typename Compute, typename... Bytes>
inline __m256i in_words(const Compute& compute, Bytes... bytes) {
  const __m256i zero = _mm256_setzero_si256();
  return _mm256_packus_epi16(compute(_mm256_unpacklo_epi8(bytes, zero)...),
                             compute(_mm256_unpackhi_epi8(bytes, zero)...));
}

// Green's part is too large for 16 bits, so this adds the others' distances to green.
void to_grey(Rgb in, Byte* grey, int width) {
  const auto weigh = [](__m256i distances) {
    const __m256i sum =
        _mm256_madd_epi16(distances, _mm256_set1_epi32(kBlueInGrey << 16 | kRedInGrey));
    return _mm256_srai_epi32(_mm256_add_epi32(sum, _mm256_set1_epi32(0x8000)), 16);
  };
  const auto compute = [&](__m256i red, __m256i green, __m256i blue) {
    red = _mm256_sub_epi16(red, green);
    blue = _mm256_sub_epi16(blue, green);
    return _mm256_add_epi16(green, _mm256_packs_epi32(weigh(_mm256_unpacklo_epi16(red, blue)),
                                                      weigh(_mm256_unpackhi_epi16(red, blue))));
  };
  for (int x = 0; x < width; x += 32) {
    store32(grey + x,
            in_words(compute, load32(in.red + x), load32(in.green + x), load32(in.blue + x)));
  }
}

void blend_fixed(Byte* row, const Byte* base, FixedFactor factor, int width) {
  const __m256i whole = _mm256_set1_epi16(factor.whole),
                fraction = _mm256_set1_epi16(factor.fraction);
  const auto compute = [&](__m256i value, __m256i from) {
    const __m256i distance = _mm256_sub_epi16(value, from);
    return _mm256_add_epi16(_mm256_add_epi16(from, _mm256_mullo_epi16(distance, whole)),
                            _mm256_mulhi_epi16(distance, fraction));
  };
  for (int x = 0; x < width; x += 32) {
    store32(row + x, in_words(compute, load32(row + x), load32(base + x)));
  }
}

std::uint64_t sum(const Byte* row, int width) {
  __m256i sums = _mm256_setzero_si256();
  int x = 0;
  for (; x + 32 <= width; x += 32) {
    sums = _mm256_add_epi64(sums, _mm256_sad_epu8(load32(row + x), _mm256_setzero_si256()));
  }
  std::uint64_t parts[4];
  store32(parts, sums);
  return parts[0] + parts[1] + parts[2] + parts[3] + kPortableKernels.sum(row + x, width - x);
}

}  // namespace
}  // namespace avx2

constinit const Kernels kAvx2Kernels{
    .name = "avx2",
    .split = avx2::split,
    .merge = avx2::merge,
    .look_up = avx2::look_up,
    .look_up_pixels = avx2::look_up_pixels,
    .reverse = avx2::reverse,
    .resize_horizontally = avx2::resize_horizontally,
    .resize_vertically = avx2::resize_vertically,
    .to_grey = avx2::to_grey,
    .sum = avx2::sum,
    .blend = colour::blend<avx2::Floats>,
    .blend_fixed = avx2::blend_fixed,
    .shift_hue = colour::shift_hue<avx2::Floats>,
};

}  // namespace ringloader::image
