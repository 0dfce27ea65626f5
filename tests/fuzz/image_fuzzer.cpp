// An input that begins like a JPEG file is decoded, and any other chooses an image and its steps.
#include <cstdlib>

#include "support/image_cases.hpp"

using namespace ringloader;

namespace {

// Whatever the decoder accepts, a region must be that of the whole image.
bool region_agrees(std::span<const std::uint8_t> file, const test::Choose& choose) {
  std::optional<image::Jpeg> jpeg = image::Jpeg::open(file);
  if (!jpeg) return true;
  const image::Shape shape = jpeg->shape();
  if (std::int64_t{shape.height} * shape.width > 100'000) return true;
  const image::Step crop[] = {image::Crop{{choose(shape.width), choose(shape.height),
                                           1 + choose(shape.width), 1 + choose(shape.height)}}};
  const auto region = test::decoded(*jpeg, crop);
  const auto whole = test::decoded(*jpeg, {});
  return !whole || (region && region->bytes == test::transformed(*whole, crop).bytes);
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  // Choices come from the end, where a JPEG file may have any bytes.
  const test::Choose choose = [data, unused = size](int limit) mutable {
    return unused == 0 ? 0 : data[--unused] % limit;
  };
  const bool is_jpeg = size >= 2 && data[0] == 0xFF && data[1] == 0xD8;
  if (!(is_jpeg ? region_agrees({data, size}, choose) : test::agrees_with_plain_way(choose)))
    std::abort();
  return 0;
}
