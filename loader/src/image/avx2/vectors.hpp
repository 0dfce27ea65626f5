// Loads, stores and shuffles that the AVX2 kernels share.
#pragma once

#include <immintrin.h>

#include "../kernels.hpp"

namespace ringloader::image::avx2 {

inline __m256i load32(const void* in) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(in));
}

inline __m128i load16(const void* in) {
  return _mm_loadu_si128(static_cast<const __m128i*>(in));
}

inline __m256i load_halves(const void* lower, const void* upper) {
  return _mm256_inserti128_si256(_mm256_castsi128_si256(load16(lower)), load16(upper), 1);
}

inline void store32(void* out, __m256i bytes) {
  _mm256_storeu_si256(static_cast<__m256i*>(out), bytes);
}

inline void store_apart(Byte* lower, Byte* upper, __m128i halves) {
  _mm_storel_epi64(reinterpret_cast<__m128i*>(lower), halves);
  _mm_storel_epi64(reinterpret_cast<__m128i*>(upper), _mm_unpackhi_epi64(halves, halves));
}

inline __m256i in_both_halves(__m128i half) {
  return _mm256_broadcastsi128_si256(half);
}

// The address need not be valid.
inline void prefetch(const void* from, std::ptrdiff_t ahead) {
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

}  // namespace ringloader::image::avx2
