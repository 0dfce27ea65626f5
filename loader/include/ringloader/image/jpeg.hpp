#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "ringloader/image/pixels.hpp"

namespace ringloader::image {

/// Loads libjpeg-turbo, and returns the file through which it was found. Returns nothing if this
/// build or this machine lacks it. Only the first call searches, and it begins with `preferred`,
/// which is the library or one that depends on it.
const std::optional<std::string>& load_jpeg_library(const std::string& preferred = {});

class Decompressor;

/// A JPEG file in somebody's memory, for one thread at a time. Any region of it has the pixels that
/// Pillow gives when it decodes the whole file and converts it to RGB.
class Jpeg {
 public:
  /// Returns nothing unless the file is plainly whole and ordinary, and the library is there.
  static std::optional<Jpeg> open(std::span<const std::uint8_t> file);

  Jpeg(Jpeg&&) = default;
  Jpeg& operator=(Jpeg&&) = default;

  Shape shape() const { return shape_; }
  /// Whether it has any but JFIF's plain header. Pillow reads metadata, and may warn or raise at
  /// it.
  bool has_metadata() const { return has_metadata_; }

  /// Passes the region to `take` a few rows at a time, from the top. Returns false if the library
  /// met damage on the way.
  [[nodiscard]] bool decode(Region region, const std::function<void(const Pixels&)>& take);

 private:
  Jpeg() = default;

  std::span<const std::uint8_t> file_;
  Shape shape_;
  bool has_metadata_ = false;
  std::shared_ptr<Decompressor> unused_;  ///< The one that read the header, until it has decoded.
};

struct DecodedJpeg {
  Shape shape;
  std::vector<std::uint8_t> bytes;  ///< Four for each pixel.

  Pixels pixels() const { return {bytes.data(), shape, 4, std::ptrdiff_t{4} * shape.width}; }
};

/// Decodes any file that the library can, such as a progressive or a CMYK one, as Pillow does.
/// Throws std::runtime_error with the reason if it cannot.
DecodedJpeg decode_whole(std::span<const std::uint8_t> file);

/// A small file can ask for gigabytes. This is the limit above which Pillow raises.
inline void check_pixel_count(Shape shape) {
  if (std::int64_t{shape.width} * shape.height > 178'956'970) {
    throw std::runtime_error("it has more than 178,956,970 pixels");
  }
}

}  // namespace ringloader::image
