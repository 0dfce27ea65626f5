#include "ringloader/image/jpeg.hpp"

#include <algorithm>
#include <limits>
#include <stdexcept>
#include <utility>
#include <vector>

#include "jpeg_library.hpp"
#include "jpeg_markers.hpp"
#include "jpeg_scan.hpp"

namespace ringloader::image {
namespace {

// Grey, 4:4:4, 4:2:2 and 4:2:0 in one scan. Versions of the library differ on other layouts.
bool has_ordinary_layout(const jpeg_decompress_struct& state) {
  const auto samples = [&](int component, int across, int down) {
    const jpeg_component_info& info = state.comp_info[component];
    return info.h_samp_factor == across && info.v_samp_factor == down;
  };
  if (state.data_precision != 8 || state.comps_in_scan != state.num_components) return false;
  if (state.num_components == 1) return samples(0, 1, 1);
  return state.num_components == 3 && samples(1, 1, 1) && samples(2, 1, 1) &&
         (samples(0, 1, 1) || samples(0, 2, 1) || samples(0, 2, 2));
}

// Reads the header and checks the tables. Returns null if anything is amiss.
std::shared_ptr<Decompressor> start_decompressor(std::span<const std::uint8_t> file) {
  auto decompressor = std::make_shared<Decompressor>(*jpeg_functions());
  const JpegFunctions& library = decompressor->library;
  jpeg_decompress_struct& state = decompressor->state;
  const auto read_header = [&] {
    library.mem_src(&state, file.data(), static_cast<std::uint32_t>(file.size()));
    library.read_header(&state, TRUE);
    state.out_color_space = JCS_EXT_RGBX;
  };
  const bool started = decompressor->create() && decompressor->attempt(read_header) &&
                       has_ordinary_layout(state) &&
                       decompressor->attempt([&] { library.start(&state); });
  return started ? decompressor : nullptr;
}

}  // namespace

std::optional<Jpeg> Jpeg::open(std::span<const std::uint8_t> file) {
  if (jpeg_functions() == nullptr || file.size() > std::numeric_limits<std::uint32_t>::max()) {
    return std::nullopt;
  }
  const Markers markers = read_markers(file);
  if (!markers.are_ordinary) return std::nullopt;
  Jpeg jpeg;
  jpeg.has_metadata_ = markers.has_metadata;
  jpeg.file_ = file;
  jpeg.unused_ = start_decompressor(file);
  if (!jpeg.unused_) return std::nullopt;
  const jpeg_decompress_struct& state = jpeg.unused_->state;
  jpeg.shape_ = {3, static_cast<int>(state.output_height), static_cast<int>(state.output_width)};
  return jpeg;
}

bool Jpeg::decode(Region region, const std::function<void(const Pixels&)>& take) {
  if (std::min(region.left, region.top) < 0 || std::min(region.width, region.height) < 1 ||
      region.width > shape_.width - region.left || region.height > shape_.height - region.top) {
    throw std::invalid_argument("the region must have pixels, and lie within the image");
  }
  const auto decompressor = unused_ ? std::exchange(unused_, nullptr) : start_decompressor(file_);
  if (!decompressor) return false;
  const JpegFunctions& library = decompressor->library;
  jpeg_decompress_struct& state = decompressor->state;

  // Chroma is interpolated from its neighbours, so the columns at a cut are wrong. A margin keeps
  // them out, and keeps the library from the plainer method that it has for very narrow images.
  constexpr int kMargin = 4;
  JDIMENSION left = std::max(region.left - kMargin, 0);
  JDIMENSION width = std::min(region.left + region.width + kMargin, shape_.width) - left;
  // It moves `left` back to a block's edge.
  if (!decompressor->attempt([&] { library.crop_scanline(&state, &left, &width); })) return false;
  const auto scan =
      JpegScan::suits(state) ? std::make_unique<JpegScan>(*decompressor, left, width) : nullptr;
  const auto skip_rows = [&] { library.skip_scanlines(&state, region.top); };
  if (region.top > 0 && !decompressor->attempt(skip_rows)) return false;

  // The library writes around the cache to a row that is aligned for its vectors, so none is.
  constexpr int kStrip = 8;
  const std::size_t row_pixels = (std::size_t{width} + 7) / 8 * 8;
  std::vector<std::uint32_t> strip(kStrip * row_pixels + 1);
  JSAMPROW rows[kStrip];
  for (int row = 0; row < kStrip; ++row) {
    rows[row] = reinterpret_cast<JSAMPROW>(&strip[row * row_pixels + 1]);
  }

  for (int remaining = region.height; remaining > 0;) {
    JDIMENSION read = 0;
    const auto read_rows = [&] {
      read = library.read_scanlines(&state, rows, std::min(remaining, kStrip));
    };
    if (!decompressor->attempt(read_rows) || read == 0 || (scan && scan->has_failed())) {
      return false;
    }
    take({rows[0] + std::size_t{4} * (region.left - left),
          {3, static_cast<int>(read), region.width},
          4,
          rows[1] - rows[0]});
    remaining -= static_cast<int>(read);
  }
  return true;
}

}  // namespace ringloader::image
