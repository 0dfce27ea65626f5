#include "ringloader/cache/checksum.hpp"

#include <array>
#include <bit>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace ringloader::engine {
namespace {

static_assert(std::endian::native == std::endian::little, "stored records are little-endian");

constexpr std::array<std::uint64_t, 5> kPrimes{0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F,
                                               0x165667B19E3779F9, 0x85EBCA77C2B2AE63,
                                               0x27D4EB2F165667C5};

template <typename T>
std::uint64_t next_number(const std::byte*& at) {
  T number;
  std::memcpy(&number, at, sizeof number);
  at += sizeof number;
  return number;
}

constexpr std::uint64_t mix_in(std::uint64_t lane, std::uint64_t input) {
  return std::rotl(lane + (input * kPrimes[1]), 31) * kPrimes[0];
}

using Accumulators = std::array<std::uint64_t, 8>;
constexpr std::size_t kStripesInBlock = 16;
constexpr std::size_t kBlockBytes = kStripesInBlock * sizeof(Accumulators);
constexpr auto kSecret = [] {
  std::array<std::uint64_t, kStripesInBlock + 8> secret{};
  std::uint64_t word = 0;
  for (std::uint64_t& key : secret) key = word = mix_in(word, 1);
  return secret;
}();

#ifdef __SSE2__
// Compilers do not find the instruction for these products by themselves.
void accumulate_pair(std::uint64_t* sums, const std::byte* input, const std::uint64_t* keys) {
  const auto load = [](const void* at) { return _mm_loadu_si128(static_cast<const __m128i*>(at)); };
  const __m128i keyed = _mm_xor_si128(load(input), load(keys));
  const __m128i products = _mm_mul_epu32(keyed, _mm_srli_epi64(keyed, 32));
  const __m128i swapped = _mm_shuffle_epi32(load(input), _MM_SHUFFLE(1, 0, 3, 2));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(sums),
                   _mm_add_epi64(load(sums), _mm_add_epi64(products, swapped)));
}
#else
void accumulate_pair(std::uint64_t* sums, const std::byte* input, const std::uint64_t* keys) {
  for (std::size_t lane = 0; lane < 2; ++lane) {
    const std::uint64_t word = next_number<std::uint64_t>(input);
    const std::uint64_t keyed = word ^ keys[lane];
    sums[lane] += (keyed & 0xFFFFFFFF) * (keyed >> 32);
    sums[lane ^ 1] += word;
  }
}
#endif

}  // namespace

std::uint64_t bulk_checksum(ByteSpan bytes, std::uint64_t seed) {
  if (bytes.size() < kBlockBytes) return checksum(bytes, seed);
  Accumulators sums{};
  for (; bytes.size() >= kBlockBytes; bytes = bytes.subspan(kBlockBytes)) {
    for (std::size_t stripe = 0; stripe < kStripesInBlock; ++stripe) {
      const std::byte* const input = bytes.data() + (stripe * sizeof sums);
      for (std::size_t lane = 0; lane < sums.size(); lane += 2) {
        accumulate_pair(&sums[lane], input + (8 * lane), &kSecret[stripe + lane]);
      }
    }
    for (std::size_t lane = 0; lane < sums.size(); ++lane) {
      sums[lane] = (sums[lane] ^ (sums[lane] >> 47) ^ kSecret[kStripesInBlock + lane]) * 0x9E3779B1;
    }
  }
  const Accumulators result = sums;
  return checksum(bytes, checksum(std::as_bytes(std::span(result)), seed));
}

std::uint64_t checksum(ByteSpan bytes, std::uint64_t seed) {
  const std::byte* at = bytes.data();
  const std::byte* const end = at + bytes.size();
  std::uint64_t sum = seed + kPrimes[4];
  if (bytes.size() >= 32) {
    std::uint64_t first = seed + kPrimes[0] + kPrimes[1];
    std::uint64_t second = seed + kPrimes[1];
    std::uint64_t third = seed;
    std::uint64_t fourth = seed - kPrimes[0];
    while (end - at >= 32) {
      first = mix_in(first, next_number<std::uint64_t>(at));
      second = mix_in(second, next_number<std::uint64_t>(at));
      third = mix_in(third, next_number<std::uint64_t>(at));
      fourth = mix_in(fourth, next_number<std::uint64_t>(at));
    }
    sum = std::rotl(first, 1) + std::rotl(second, 7) + std::rotl(third, 12) + std::rotl(fourth, 18);
    for (const std::uint64_t lane : {first, second, third, fourth}) {
      sum = ((sum ^ mix_in(0, lane)) * kPrimes[0]) + kPrimes[3];
    }
  }
  sum += bytes.size();
  while (end - at >= 8) {
    sum =
        (std::rotl(sum ^ mix_in(0, next_number<std::uint64_t>(at)), 27) * kPrimes[0]) + kPrimes[3];
  }
  if (end - at >= 4) {
    sum = (std::rotl(sum ^ (next_number<std::uint32_t>(at) * kPrimes[0]), 23) * kPrimes[1]) +
          kPrimes[2];
  }
  while (at != end) {
    sum = std::rotl(sum ^ (next_number<std::uint8_t>(at) * kPrimes[4]), 11) * kPrimes[0];
  }
  sum = (sum ^ (sum >> 33)) * kPrimes[1];
  sum = (sum ^ (sum >> 29)) * kPrimes[2];
  return sum ^ (sum >> 32);
}

}  // namespace ringloader::engine
