// A dataset's get() ends by writing a new tensor, which Stack then copies into the batch. In a
// worker, libtorch's allocator hands out the batch's next row for a tensor of just that size, so
// the example is usually made in its place.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>

namespace ringloader::detail::row_loan {

/// Puts the lending allocator in front of libtorch's own, unless the program has set another.
void install_allocator();

/// Lends the row to one tensor at a time, until withdraw(). False if it declines.
[[nodiscard]] bool offer(std::span<std::byte> row);

/// Ends the offer, and drops the `example` that was made in the row. False if a tensor still has
/// the row: `batch` is then kept for good, and this process lends no more.
[[nodiscard]] bool withdraw(const at::Tensor& batch, at::Tensor example = {});

}  // namespace ringloader::detail::row_loan
