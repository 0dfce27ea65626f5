#include "ringloader/image/target.hpp"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <string>
#include <utility>

#include "float_kernels.hpp"
#include "look_up.hpp"
#include "planes.hpp"

namespace ringloader::image {
namespace {

template <std::size_t kSize>
void write_elements(const Kernels& kernels, const Planes& planes, const Target& target) {
  const auto [channels, height, width] = planes.shape;
  const Table* table = target.table;
  std::byte* out = target.memory.data();
  if (target.channels_last && channels == 3) {
    const auto look_up = kSize == 4 ? kernels.look_up_pixels : look_up_pixels<kSize>;
    for (int y = 0; y < height; ++y, out += 3 * kSize * width) {
      if (table == nullptr) {
        kernels.merge(planes.rgb(y), reinterpret_cast<Byte*>(out), width);
      } else {
        look_up(planes.rgb(y), table->of_channel(0), out, width);
      }
    }
    return;
  }
  const auto look_up = kSize == 4 ? kernels.look_up : look_up_channel<kSize>;
  for (int channel = 0; channel < channels; ++channel) {
    if (table != nullptr && table->normalisation(channel)) {
      kernels.normalise({planes.row(channel, 0), planes.row_stride}, width, height,
                        *table->normalisation(channel), out);
      out += kSize * width * height;
      continue;
    }
    for (int y = 0; y < height; ++y, out += kSize * width) {
      if (table == nullptr) {
        std::memcpy(out, planes.row(channel, y), width);
      } else {
        look_up(planes.row(channel, y), table->of_channel(channel), out, width);
      }
    }
  }
}

// Looks for the mean and deviation near those that the ends of the table suggest.
std::optional<Normalisation> find_normalisation(const std::byte* elements) {
  std::array<float, 256> table{};
  std::memcpy(table.data(), elements, sizeof table);
  const auto gives_table = [&](const Normalisation& how) {
    for (int value = 0; value < 256; ++value) {
      const float result = in_floats::normalised(static_cast<float>(value), how);
      if (std::bit_cast<std::uint32_t>(result) != std::bit_cast<std::uint32_t>(table[value]))
        return false;
    }
    return true;
  };
  const auto neighbour = [](float number, int steps) {
    return std::bit_cast<float>(std::bit_cast<std::uint32_t>(number) + steps);
  };
  // torchvision's v1 divides by 255, and v2 multiplies by its inverse.
  constexpr float kCoarse = 257.0F / 65536, kFine = static_cast<float>(1.0 / 255 - kCoarse);
  for (const auto& [scale, fine_scale] : {std::pair(kCoarse, kFine), std::pair(1.0F / 255, 0.0F)}) {
    for (const int steps : {0, 1, -1, 2, -2, 3, -3}) {
      const float deviation = neighbour(1 / (table[255] - table[0]), steps);
      for (const int mean_steps : {0, 1, -1}) {
        const Normalisation how{scale, fine_scale, neighbour(-table[0] * deviation, mean_steps),
                                deviation};
        if (std::isfinite(how.mean) && std::isnormal(deviation) && gives_table(how)) return how;
      }
    }
  }
  return std::nullopt;
}

std::size_t element_size_of(const Target& target) {
  return target.table == nullptr ? 1 : target.table->element_size();
}

}  // namespace

Table::Table(std::span<const std::byte> elements, int channels)
    : elements_(elements.begin(), elements.end()),
      channels_(channels),
      element_size_(elements.size() / (channels == 3 ? 768 : 256)) {
  if ((channels != 1 && channels != 3) || !std::has_single_bit(element_size_) ||
      element_size_ > 8 || elements.size() != element_size_ * 256 * channels) {
    throw std::invalid_argument(
        "a table must have 256 elements of 1, 2, 4 or 8 bytes for each of 1 or 3 channels");
  }
  for (int channel = 0; channel < channels && element_size_ == sizeof(float); ++channel) {
    normalisations_[channel] = find_normalisation(of_channel(channel));
  }
}

void Target::check(Shape shape) const {
  if (table != nullptr && table->channels() != shape.channels) {
    throw std::invalid_argument("the table and the image have different numbers of channels");
  }
  const std::size_t size = element_size_of(*this) * shape.channels * shape.height * shape.width;
  if (size != memory.size()) {
    throw std::invalid_argument("the image takes " + std::to_string(size) +
                                " bytes, and its target has " + std::to_string(memory.size()));
  }
}

void write_target(const Kernels& kernels, const Planes& planes, const Target& target) {
  constexpr std::array kBySize{&write_elements<1>, &write_elements<2>, &write_elements<4>,
                               &write_elements<8>};
  kBySize[std::countr_zero(element_size_of(target))](kernels, planes, target);
}

}  // namespace ringloader::image
