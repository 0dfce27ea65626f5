// Takes the place of the decoder in a build without libjpeg-turbo. It declines every file.
#include "ringloader/image/jpeg.hpp"

namespace ringloader::image {

const std::optional<std::string>& load_jpeg_library(const std::string& /*preferred*/) {
  static const std::optional<std::string> none;
  return none;
}

std::optional<Jpeg> Jpeg::open(std::span<const std::uint8_t> /*file*/) {
  return std::nullopt;
}

// NOLINTNEXTLINE(readability-make-member-function-const): the real one changes the object.
bool Jpeg::decode(Region /*region*/, const std::function<void(const Pixels&)>& /*take*/) {
  return false;
}

DecodedJpeg decode_whole(std::span<const std::uint8_t> /*file*/) {
  throw std::runtime_error("ringloader was built without libjpeg-turbo");
}

}  // namespace ringloader::image
