// The portable lookups, for elements of any size.
#pragma once

#include <cstring>

#include "kernels.hpp"

namespace ringloader::image {

template <std::size_t kSize>
void look_up_channel(const Byte* in, const std::byte* table, std::byte* out, int width) {
  for (int x = 0; x < width; ++x, out += kSize) std::memcpy(out, table + kSize * in[x], kSize);
}

template <std::size_t kSize>
void look_up_pixels(Rgb in, const std::byte* table, std::byte* out, int width) {
  for (int x = 0; x < width; ++x, out += 3 * kSize) {
    std::memcpy(out, table + kSize * in.red[x], kSize);
    std::memcpy(out + kSize, table + kSize * (256 + in.green[x]), kSize);
    std::memcpy(out + 2 * kSize, table + kSize * (512 + in.blue[x]), kSize);
  }
}

}  // namespace ringloader::image
