#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ringloader/batch/bytes.hpp"

namespace ringloader::engine {

using Dims = std::vector<std::int64_t>;

/// The product, or a size that no allocator grants where that would overflow.
std::size_t times(std::size_t count, std::size_t size);

/// Elements in somebody's memory. Strides are in bytes.
struct View {
  const std::byte* data = nullptr;
  std::size_t item_size = 1;
  Dims shape;
  Dims strides;

  static View of(ByteSpan bytes) { return {bytes.data(), bytes.size(), {}, {}}; }

  /// The bytes of all elements, packed.
  std::size_t dense_size() const;
  /// From the first element to the end of the last. No stride may be negative.
  std::size_t reach() const;
  bool is_row_major() const;
};

Dims row_major_strides(const Dims& shape, std::size_t item_size);

/// Copies one row into a batch of `batch_size` bytes. If that would not stay in the cache anyway,
/// the stores go around it, which saves reading the target in first.
void copy_row(std::byte* target, const std::byte* source, std::size_t size, std::size_t batch_size);

/// Packs the elements at `target`, in row-major order.
void copy_dense(std::byte* target, const View& view);

}  // namespace ringloader::engine
