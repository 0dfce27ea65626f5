#include "ringloader/batch/view.hpp"

#include <algorithm>
#include <cstring>

#if defined(__SSE2__) || defined(_M_X64)
#include <emmintrin.h>
#define RINGLOADER_STREAMING_STORES
#endif

namespace ringloader::engine {
namespace {

// With the size known at compile time, each memcpy becomes one move.
template <std::size_t Size>
std::byte* copy_strided(std::byte* target, const std::byte* source, std::int64_t count,
                        std::int64_t stride) {
  for (std::int64_t index = 0; index < count; ++index, target += Size) {
    std::memcpy(target, source + (index * stride), Size);
  }
  return target;
}

// Copies the dimensions [dim, outer), below which the view has runs of `run` packed bytes.
std::byte* copy_runs(std::byte* target, const std::byte* source, const View& view, std::size_t dim,
                     std::size_t outer, std::size_t run) {
  if (dim == outer) {
    std::memcpy(target, source, run);
    return target + run;
  }
  const std::int64_t count = view.shape[dim];
  const std::int64_t stride = view.strides[dim];
  if (dim + 1 == outer) {
    if (run == 1) return copy_strided<1>(target, source, count, stride);
    if (run == 2) return copy_strided<2>(target, source, count, stride);
    if (run == 4) return copy_strided<4>(target, source, count, stride);
    if (run == 8) return copy_strided<8>(target, source, count, stride);
  }
  for (std::int64_t index = 0; index < count; ++index) {
    target = copy_runs(target, source + (index * stride), view, dim + 1, outer, run);
  }
  return target;
}

// How many dimensions lie outside the packed run, and that run's size.
std::pair<std::size_t, std::size_t> packed_tail(const View& view) {
  std::size_t outer = view.shape.size();
  std::size_t run = view.item_size;
  while (outer > 0 && (view.shape[outer - 1] == 1 ||
                       view.strides[outer - 1] == static_cast<std::int64_t>(run))) {
    run *= static_cast<std::size_t>(view.shape[--outer]);
  }
  return {outer, run};
}

}  // namespace

std::size_t times(std::size_t count, std::size_t size) {
  constexpr std::size_t kAbsurd = std::size_t{1} << 56;
  const bool fits = (count | size) >> 28 == 0 || size == 0 || count <= kAbsurd / size;
  return fits ? count * size : kAbsurd;
}

std::size_t View::dense_size() const {
  std::size_t size = item_size;
  for (const std::int64_t length : shape) size = times(static_cast<std::size_t>(length), size);
  return size;
}

std::size_t View::reach() const {
  std::size_t size = item_size;
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] == 0) return 0;
    size += static_cast<std::size_t>((shape[dim] - 1) * strides[dim]);
  }
  return size;
}

bool View::is_row_major() const {
  return packed_tail(*this).first == 0;
}

Dims row_major_strides(const Dims& shape, std::size_t item_size) {
  Dims strides(shape.size());
  auto stride = static_cast<std::int64_t>(item_size);
  for (std::size_t dim = shape.size(); dim-- > 0;) {
    strides[dim] = stride;
    if (shape[dim] > 0)
      stride = static_cast<std::int64_t>(
          times(static_cast<std::size_t>(shape[dim]), static_cast<std::size_t>(stride)));
  }
  return strides;
}

void copy_row(std::byte* target, const std::byte* source, std::size_t size,
              [[maybe_unused]] std::size_t batch_size) {
#ifdef RINGLOADER_STREAMING_STORES
  constexpr std::size_t kLine = 64;
  if (batch_size >= (std::size_t{8} << 20) && size >= 64 * kLine) {
    const std::size_t head = (kLine - (reinterpret_cast<std::uintptr_t>(target) % kLine)) % kLine;
    const std::size_t end = head + ((size - head) / kLine * kLine);
    std::memcpy(target, source, head);
    for (std::size_t at = head; at < end; at += kLine) {
      const auto* from = reinterpret_cast<const __m128i*>(source + at);
      auto* to = reinterpret_cast<__m128i*>(target + at);
      for (int part = 0; part < 4; ++part)
        _mm_stream_si128(to + part, _mm_loadu_si128(from + part));
    }
    _mm_sfence();  // Such stores are not ordered by the one that publishes the batch.
    std::memcpy(target + end, source + end, size - end);
    return;
  }
#endif
  std::memcpy(target, source, size);
}

void copy_dense(std::byte* target, const View& view) {
  if (view.dense_size() == 0) return;
  const auto [outer, run] = packed_tail(view);
  copy_runs(target, view.data, view, 0, outer, run);
}

}  // namespace ringloader::engine
