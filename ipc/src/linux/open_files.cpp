#include "ringloader/ipc/open_files.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <string>

#include "posix.hpp"

namespace ringloader::ipc {
namespace {

// Shared memory has no links.
std::map<int, FileId> files_by_descriptor() {
  std::map<int, FileId> files;
  std::error_code no_proc;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", no_proc)) {
    const int fd = std::stoi(entry.path().filename());
    struct stat status{};
    if (fd > STDERR_FILENO && ::fstat(fd, &status) == 0 && S_ISREG(status.st_mode) &&
        status.st_nlink > 0) {
      files.emplace(fd, FileId{status.st_dev, status.st_ino});
    }
  }
  return files;
}

bool has_line_with(const std::string& path, const std::string& text) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.find(text) != line.npos) return true;
  }
  return false;
}

}  // namespace

std::set<FileId> open_files() {
  std::set<FileId> files;
  for (const auto& [fd, file] : files_by_descriptor()) files.insert(file);
  return files;
}

// Each number stays taken, so that a thread that still writes to it reaches no other file.
bool close_open_files() {
  const Handle nothing(::open("/dev/null", O_RDWR | O_CLOEXEC));
  for (const auto& [fd, file] : files_by_descriptor()) {
    const bool locked = has_line_with("/proc/self/fdinfo/" + std::to_string(fd), "lock:");
    if (locked && has_line_with("/proc/self/maps", " " + std::to_string(file.second) + " ")) {
      return false;
    }
    if (::dup2(fd_of(nothing), fd) < 0) return false;
  }
  return true;
}

}  // namespace ringloader::ipc
