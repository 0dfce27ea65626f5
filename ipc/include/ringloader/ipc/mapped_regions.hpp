// The parts of this process's memory that show a file, or that other processes may share.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace ringloader::ipc {

struct MappedRegion {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;
  bool shared = false;  ///< What others write to the same memory or file shows here.
  bool writable = false;
  std::filesystem::path file;  ///< Empty unless both the file and `offset` are known.
  std::uint64_t offset = 0;
};

/// In the order of their addresses.
std::vector<MappedRegion> mapped_regions();

}  // namespace ringloader::ipc
