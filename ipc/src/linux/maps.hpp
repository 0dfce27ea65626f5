#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace ringloader::ipc {

/// A line of /proc/self/maps.
struct MapsLine {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;
  bool is_writable = false;
  bool is_shared = false;
  std::uint64_t offset = 0;
  std::string file_id;  ///< Its device and inode.
  std::string path;     ///< Empty for memory that shows no file.

  bool is_deleted() const { return path.ends_with(" (deleted)"); }
};

/// The lines that show a file or are shared. A refusal by the OS is a std::system_error.
std::vector<MapsLine> read_maps();

}  // namespace ringloader::ipc
