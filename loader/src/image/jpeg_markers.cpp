#include "jpeg_markers.hpp"

#include <string_view>

namespace ringloader::image {
namespace {

enum Marker : unsigned {
  kBaselineFrame = 0xC0,
  kExtendedFrame = 0xC1,
  kHuffmanTables = 0xC4,
  kFirstRestart = 0xD0,
  kLastRestart = 0xD7,
  kEndOfImage = 0xD9,
  kStartOfScan = 0xDA,
  kQuantisationTables = 0xDB,
  kRestartInterval = 0xDD,
  kFirstApplication = 0xE0,
  kLastApplication = 0xEF,
  kComment = 0xFE,
};

unsigned byte_at(std::string_view bytes, std::size_t at) {
  return static_cast<std::uint8_t>(bytes[at]);
}

// In a scan, 0xFF is followed by zero or by a marker.
bool reaches_end_marker(std::string_view scan) {
  for (std::size_t at = scan.find('\xFF'); at < scan.size() - 1; at = scan.find('\xFF', at + 2)) {
    const unsigned marker = byte_at(scan, at + 1);
    if (marker != 0 && (marker < kFirstRestart || marker > kLastRestart)) {
      return marker == kEndOfImage;
    }
  }
  return false;
}

}  // namespace

Markers read_markers(std::span<const std::uint8_t> file) {
  std::string_view rest(reinterpret_cast<const char*>(file.data()), file.size());
  if (!rest.starts_with("\xFF\xD8")) return {};
  rest.remove_prefix(2);
  bool has_metadata = false;
  while (rest.size() >= 4 && rest[0] == '\xFF') {
    const unsigned marker = byte_at(rest, 1), length = byte_at(rest, 2) * 256 + byte_at(rest, 3);
    if (length < 2 || length + 2 >= rest.size()) break;
    const std::string_view segment = rest.substr(4, length - 2);
    rest.remove_prefix(length + 2);
    if (marker == kStartOfScan) return {reaches_end_marker(rest), has_metadata};
    if (marker == kComment || (marker >= kFirstApplication && marker <= kLastApplication)) {
      has_metadata |=
          marker != kFirstApplication || segment.size() != 14 || !segment.starts_with("JFIF");
    } else if (marker != kBaselineFrame && marker != kExtendedFrame && marker != kHuffmanTables &&
               marker != kQuantisationTables && marker != kRestartInterval) {
      break;
    }
  }
  return {};
}

}  // namespace ringloader::image
