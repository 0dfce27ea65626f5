#include "ringloader/ipc/open_files.hpp"

#include "win32.hpp"

namespace ringloader::ipc {

// No documented call lists a process's handles. Their values are small multiples of four, and
// free ones are used again, so a long run of free values means that no more follow.
std::set<FileId> open_files() {
  constexpr int kLongRun = 256;
  std::set<FileId> files;
  for (NativeHandle value = 4, unused = 0; unused < kLongRun; value += 4) {
    DWORD flags = 0;
    unused = ::GetHandleInformation(raw(value), &flags) != 0 ? 0 : unused + 1;
    BY_HANDLE_FILE_INFORMATION file{};
    if (unused == 0 && ::GetFileType(raw(value)) == FILE_TYPE_DISK &&
        ::GetFileInformationByHandle(raw(value), &file) != 0 &&
        (file.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY) == 0) {
      files.emplace(file.dwVolumeSerialNumber,
                    (std::uint64_t{file.nFileIndexHigh} << 32) | file.nFileIndexLow);
    }
  }
  return files;
}

// Only a forked worker exits without running more code, and Windows has none.
bool close_open_files() {
  return false;
}

}  // namespace ringloader::ipc
