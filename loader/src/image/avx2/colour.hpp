// The AVX2 kernels for colours, and the numbers for those in float_kernels.hpp.
#pragma once

#include "../float_kernels.hpp"
#include "vectors.hpp"

namespace ringloader::image::avx2 {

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

// A large image goes around the cache, where it would only push out what the next sample needs.
inline void normalise(Rows<const Byte> in, int width, int height, Normalisation how,
                      std::byte* out) {
  const bool is_aligned = width % 8 == 0 && reinterpret_cast<std::uintptr_t>(out) % 32 == 0;
  if (!is_aligned || std::int64_t{width} * height < std::int64_t{128} * 128) {
    return in_floats::normalise<Floats>(in, width, height, how, out);
  }
  in_floats::normalise<Floats>(in, width, height, how, out, [](std::byte* at, Floats floats) {
    _mm256_stream_ps(reinterpret_cast<float*>(at), floats.lanes);
  });
  _mm_sfence();
}

// Gives `compute` the bytes of each argument as 16-bit numbers, and packs its results.
template <typename Compute, typename... Bytes>
inline __m256i in_words(const Compute& compute, Bytes... bytes) {
  const __m256i zero = _mm256_setzero_si256();
  return _mm256_packus_epi16(compute(_mm256_unpacklo_epi8(bytes, zero)...),
                             compute(_mm256_unpackhi_epi8(bytes, zero)...));
}

// Green's part is too large for 16 bits, so this adds the others' distances to green.
inline void to_grey(Rgb in, Byte* grey, int width) {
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

inline void blend_fixed(Byte* row, const Byte* base, FixedFactor factor, int width) {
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

inline std::uint64_t sum(const Byte* row, int width) {
  __m256i sums = _mm256_setzero_si256();
  int x = 0;
  for (; x + 32 <= width; x += 32) {
    sums = _mm256_add_epi64(sums, _mm256_sad_epu8(load32(row + x), _mm256_setzero_si256()));
  }
  std::uint64_t parts[4];
  store32(parts, sums);
  return parts[0] + parts[1] + parts[2] + parts[3] + kPortableKernels.sum(row + x, width - x);
}

}  // namespace ringloader::image::avx2
