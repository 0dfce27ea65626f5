#include "kernels.hpp"

#include <atomic>

#if defined(RINGLOADER_AVX2) && defined(_MSC_VER)
#include <intrin.h>
#endif

#include "ringloader/image/transform.hpp"

namespace ringloader::image {
namespace {

#if defined(RINGLOADER_AVX2) && defined(_MSC_VER)
bool has_avx2() {
  int features[4];
  __cpuid(features, 1);
  constexpr int kAvxAndXsave = 3 << 27;
  if ((features[2] & kAvxAndXsave) != kAvxAndXsave || (_xgetbv(0) & 6) != 6) return false;
  __cpuidex(features, 7, 0);
  return (features[1] & 1 << 5) != 0;
}
#elif defined(RINGLOADER_AVX2)
bool has_avx2() {
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx2");
}
#endif

const Kernels* fastest_kernels() {
#if defined(RINGLOADER_AVX2)
  return has_avx2() ? &kAvx2Kernels : &kPortableKernels;
#elif defined(RINGLOADER_NEON)
  return &kNeonKernels;
#else
  return &kPortableKernels;
#endif
}

constinit std::atomic<const Kernels*> chosen_kernels{nullptr};

}  // namespace

const Kernels& current_kernels() {
  if (chosen_kernels == nullptr) chosen_kernels = fastest_kernels();
  return *chosen_kernels;
}

const char* kernels_name() {
  return current_kernels().name;
}

void use_portable_kernels(bool portable) {
  chosen_kernels = portable ? &kPortableKernels : fastest_kernels();
}

}  // namespace ringloader::image
