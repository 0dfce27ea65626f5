#include "ringloader/ipc/available_memory.hpp"

#include <algorithm>

#include "win32.hpp"

namespace ringloader::ipc {

std::size_t available_memory() {
  MEMORYSTATUSEX status{};
  status.dwLength = sizeof status;
  if (::GlobalMemoryStatusEx(&status) == 0) throw_os_error("ask how much memory is available");
  // Despite its name, the second is what this process can still commit.
  return static_cast<std::size_t>(std::min(status.ullAvailPhys, status.ullAvailPageFile));
}

}  // namespace ringloader::ipc
