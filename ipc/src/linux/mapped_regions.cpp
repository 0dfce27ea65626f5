#include "ringloader/ipc/mapped_regions.hpp"

#include <fstream>
#include <sstream>
#include <string>

#include "posix.hpp"

namespace ringloader::ipc {

// A line reads "begin-end rw-s offset device inode path".
std::vector<MappedRegion> mapped_regions() {
  std::ifstream maps("/proc/self/maps");
  if (!maps) throw_os_error("read /proc/self/maps");
  std::vector<MappedRegion> regions;
  std::istringstream fields;
  for (std::string line; std::getline(maps, line);) {
    MappedRegion region;
    std::string access, device, inode, path;
    char dash = 0;
    fields.clear();
    fields.str(line);
    fields >> std::hex >> region.begin >> dash >> region.end >> access >> region.offset >> device >>
        inode >> std::ws;
    std::getline(fields, path);
    const bool has_file = path.starts_with('/');
    if (!has_file && !access.ends_with('s')) continue;
    region.writable = access.find('w') != access.npos;
    region.shared = access.ends_with('s') || !region.writable;
    if (has_file && !path.ends_with(" (deleted)")) region.file = path;
    regions.push_back(std::move(region));
  }
  return regions;
}

}  // namespace ringloader::ipc
