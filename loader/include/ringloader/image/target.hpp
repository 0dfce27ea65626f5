#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "ringloader/image/normalisation.hpp"
#include "ringloader/image/pixels.hpp"

namespace ringloader::image {

/// The element that each of a channel's 256 values becomes. It stands for any steps that treat each
/// value alone, such as a conversion to floats and a normalisation.
class Table {
 public:
  /// Copies 256 elements for each channel. An element has 1, 2, 4 or 8 bytes.
  Table(std::span<const std::byte> elements, int channels);

  int channels() const { return channels_; }
  std::size_t element_size() const { return element_size_; }
  const std::byte* of_channel(int channel) const {
    return &elements_[static_cast<std::size_t>(channel) * 256 * element_size_];
  }
  /// Set if it gives the very bits of all the channel's elements. Computing beats looking up.
  const std::optional<Normalisation>& normalisation(int channel) const {
    return normalisations_[channel];
  }

 private:
  std::vector<std::byte> elements_;
  int channels_;
  std::size_t element_size_;
  std::array<std::optional<Normalisation>, 3> normalisations_;
};

/// Where an image goes, such as a row of a batch.
struct Target {
  std::span<std::byte> memory;
  const Table* table = nullptr;  ///< Without one, the elements are the image's bytes.
  bool channels_last = false;

  /// Throws std::invalid_argument unless such an image fills the memory exactly.
  void check(Shape shape) const;
};

}  // namespace ringloader::image
