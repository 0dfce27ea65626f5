// The kernels that work in floats, written once for every instruction set. `Floats` holds `kLanes`
// numbers. It has arithmetic and comparisons, `min`, `max`, `select`, `truncate`, `load` from
// bytes, and `store`, which truncates and takes anything negative as 0. Each operation must round
// by itself.
#pragma once

#include <cstring>

#include "kernels.hpp"

namespace ringloader::image::in_floats {

template <typename Floats>
inline Floats normalised(Floats value, const Normalisation& how) {
  return (value * how.scale + value * how.fine_scale - how.mean) / how.deviation;
}

/// `put` writes the lanes as floats.
template <typename Floats, typename Put>
inline void normalise(Rows<const Byte> in, int width, int height, Normalisation how, std::byte* out,
                      const Put& put) {
  for (int y = 0; y < height; ++y) {
    const Byte* row = in.data + y * in.stride;
    int x = 0;
    for (; x + Floats::kLanes <= width; x += Floats::kLanes, out += sizeof(Floats)) {
      put(out, normalised(Floats::load(row + x), how));
    }
    if (x >= width) continue;
    const Floats last = normalised(Floats::load(row + x), how);
    const std::size_t size = sizeof(float) * (width - x);
    std::memcpy(out, &last, size);
    out += size;
  }
}

template <typename Floats>
void normalise(Rows<const Byte> in, int width, int height, Normalisation how, std::byte* out) {
  normalise<Floats>(in, width, height, how, out,
                    [](std::byte* at, Floats floats) { std::memcpy(at, &floats, sizeof floats); });
}

template <typename Floats>
void blend(Byte* row, const Byte* base, float factor, int width) {
  for (int x = 0; x < width; x += Floats::kLanes) {
    const Floats from = Floats::load(base + x);
    store(row + x, min(from + (Floats::load(row + x) - from) * factor, 255));
  }
}

/// The whole part of the exact `fraction * 255`, which a rounded product can overstate.
template <typename Floats>
inline Floats in_255ths(Floats fraction) {
  const Floats whole = truncate(fraction * 255);
  return select(fraction * 256 - whole < fraction, whole - 1, whole);
}

/// A hue that should be a whole number of 255ths can fall just short of it. So this rounds at the
/// same points as Pillow does.
template <typename Floats>
inline Floats hue_of(Floats red, Floats green, Floats blue, Floats top, Floats range) {
  const auto is_red = red == top;
  const auto is_green = green == top;
  const Floats sector = select(is_red, Floats(0), select(is_green, Floats(2), Floats(4)));
  const Floats next = select(is_red, green, select(is_green, blue, red));
  const Floats previous = select(is_red, blue, select(is_green, red, green));
  const Floats part = (top - max(next, previous)) / max(range, 1);
  const Floats turns = select(next < previous, sector - 1 + part, sector + 1 - part) / 6;
  return in_255ths(select(turns < 0, turns + 1, turns));
}

template <typename Floats>
void shift_hue(Rgb row, int shift, int width) {
  for (int x = 0; x < width; x += Floats::kLanes) {
    const Floats red = Floats::load(row.red + x);
    const Floats green = Floats::load(row.green + x);
    const Floats blue = Floats::load(row.blue + x);
    const Floats top = max(red, max(green, blue));
    const Floats range = top - min(red, min(green, blue));
    const Floats fall = top * in_255ths(range / max(top, 1));
    const Floats shifted = hue_of(red, green, blue, top, range) + static_cast<float>(shift);
    const Floats angle = select(shifted < 256, shifted, shifted - 256) * 6;
    // A channel is at the top within one sixth of a turn from its own angle, and falls over the
    // next sixth. All is in whole numbers up to the division.
    const auto channel = [&](float own_angle) {
      const Floats apart = max(angle - own_angle, Floats(own_angle) - angle);
      const Floats fallen = min(max(min(apart, Floats(1530) - apart) - 255, 0), 255);
      return top + 0.5F - fall * fallen / 65025;
    };
    store(row.red + x, channel(0));
    store(row.green + x, channel(510));
    store(row.blue + x, channel(1020));
  }
}

}  // namespace ringloader::image::in_floats
