#include "ringloader/ipc/mapped_regions.hpp"

#include <fstream>
#include <sstream>
#include <string>

#include "maps.hpp"
#include "posix.hpp"

namespace ringloader::ipc {

// A line reads "begin-end rw-s offset device inode path".
std::vector<MapsLine> read_maps() {
  std::ifstream maps("/proc/self/maps");
  std::vector<MapsLine> lines;
  std::istringstream fields;
  for (std::string text; std::getline(maps, text);) {
    MapsLine line;
    std::string access, inode;
    char dash = 0;
    fields.clear();
    fields.str(text);
    fields >> std::hex >> line.begin >> dash >> line.end >> access >> line.offset >> line.file_id >>
        inode >> std::ws;
    if (fields.peek() == '/') std::getline(fields, line.path);
    line.file_id += ' ' + inode;
    line.is_writable = access.find('w') != access.npos;
    line.is_shared = access.ends_with('s');
    if (line.is_shared || !line.path.empty()) lines.push_back(std::move(line));
  }
  if (!maps.eof()) throw_os_error("read /proc/self/maps");
  return lines;
}

std::vector<MappedRegion> mapped_regions() {
  std::vector<MappedRegion> regions;
  for (const MapsLine& line : read_maps()) {
    regions.push_back({.begin = line.begin,
                       .end = line.end,
                       .shared = line.is_shared || !line.is_writable,
                       .writable = line.is_writable,
                       .file = line.is_deleted() ? "" : line.path,
                       .offset = line.offset});
  }
  return regions;
}

}  // namespace ringloader::ipc
