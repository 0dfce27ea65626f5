// The plain route for the files that Jpeg declines, where there is no Pillow to leave them to.
#include <stdexcept>

#include "jpeg_library.hpp"
#include "ringloader/image/jpeg.hpp"

// It needs jpeglib.h first.
#include <jerror.h>

namespace ringloader::image {
namespace {

// Files hold the complements of the inks, as Adobe writes them.
void inks_to_rgb(std::vector<std::uint8_t>& pixels) {
  for (std::size_t at = 0; at < pixels.size(); at += 4) {
    const int light = pixels[at + 3];
    for (std::size_t channel = at; channel < at + 3; ++channel) {
      const int absorbed = (((255 - pixels[channel]) * light) + 127) / 255;
      pixels[channel] = static_cast<std::uint8_t>(light - absorbed);
    }
  }
}

}  // namespace

DecodedJpeg decode_whole(std::span<const std::uint8_t> file) {
  if (jpeg_functions() == nullptr) throw std::runtime_error("libjpeg-turbo is not installed");
  if (file.size() < 2 || file[0] != 0xFF || file[1] != 0xD8) {
    throw std::runtime_error("it is not a JPEG file, and no other format can be decoded");
  }
  Decompressor decompressor(*jpeg_functions());
  const JpegFunctions& library = decompressor.library;
  jpeg_decompress_struct& state = decompressor.state;
  // Pillow too goes on after any warning but that of a file which ends too soon.
  state.err->emit_message = [](j_common_ptr common, int /*level*/) {
    if (common->err->msg_code == JWRN_JPEG_EOF) common->err->error_exit(common);
  };
  const auto require = [&](bool has_succeeded) {
    if (has_succeeded) return;
    char message[JMSG_LENGTH_MAX];
    state.err->format_message(reinterpret_cast<j_common_ptr>(&state), message);
    throw std::runtime_error(message);
  };

  require(decompressor.create() && decompressor.attempt([&] {
    library.mem_src(&state, file.data(), static_cast<std::uint32_t>(file.size()));
    library.read_header(&state, TRUE);
  }));
  DecodedJpeg image{{3, static_cast<int>(state.image_height), static_cast<int>(state.image_width)}};
  check_pixel_count(image.shape);
  const bool has_inks = state.out_color_space == JCS_CMYK;
  if (!has_inks) state.out_color_space = JCS_EXT_RGBX;
  const std::size_t row_bytes = std::size_t{4} * state.image_width;
  image.bytes.resize(row_bytes * state.image_height);
  require(decompressor.attempt([&] {
    library.start(&state);
    while (state.output_scanline < state.output_height) {
      JSAMPROW row = &image.bytes[state.output_scanline * row_bytes];
      library.read_scanlines(&state, &row, 1);
    }
  }));
  if (has_inks) inks_to_rgb(image.bytes);
  return image;
}

}  // namespace ringloader::image
