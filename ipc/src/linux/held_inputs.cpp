#include "ringloader/ipc/held_inputs.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "posix.hpp"

namespace ringloader::ipc {
namespace {

bool is_our_memory(const std::string& name) {
  return name == "/memfd:ringloader (deleted)" || name == "/memfd:fork (deleted)";
}

bool add_open_files(HeldInputs& inputs) {
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", error)) {
    const int fd = std::stoi(entry.path().filename());
    struct stat status{};
    if (fd <= STDERR_FILENO || ::fstat(fd, &status) != 0 || !S_ISREG(status.st_mode) ||
        (::fcntl(fd, F_GETFL) & O_ACCMODE) == O_WRONLY) {
      continue;
    }
    std::error_code closed;
    std::string name = std::filesystem::read_symlink(entry.path(), closed);
    if (closed || is_our_memory(name)) continue;
    inputs.has_nameless_file |= name.ends_with(" (deleted)");
    inputs.files.push_back(std::move(name));
  }
  return !error;
}

// A line reads "begin-end rw-s offset device inode name".
bool add_mappings(HeldInputs& inputs) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    const std::size_t slash = line.find('/');
    std::string name = slash != line.npos ? line.substr(slash) : "";
    const std::size_t access = line.find(' ') + 1;
    const bool is_writable = line.at(access + 1) == 'w';
    const bool is_shared = line.at(access + 3) == 's';
    if (is_our_memory(name)) continue;
    // A write through a mapping need not change the times of a file.
    const bool is_memory = name.empty() || name.starts_with("/dev/") || name.ends_with("(deleted)");
    if (is_shared && (is_writable || is_memory)) {
      std::size_t dash = 0;
      const std::uintptr_t begin = std::stoull(line, &dash, 16);
      const std::size_t size = std::stoull(line.substr(dash + 1), nullptr, 16) - begin;
      const std::size_t offset = access + 5;
      const std::string id = line.substr(offset, line.find("  ", offset) - offset);
      inputs.memory.push_back({id + " " + std::to_string(size), name, begin, size, is_writable});
    } else if (!is_memory && (inputs.files.empty() || inputs.files.back() != name)) {
      inputs.files.push_back(std::move(name));
    }
  }
  return maps.eof();
}

}  // namespace

// Unlike a plain read, this one does not crash where the file is shorter than its mapping.
std::optional<std::vector<std::byte>> SharedRange::read() const {
  const bool is_ordinary = name.starts_with("/dev/shm/") || name.starts_with("/dev/zero");
  if (!is_ordinary && (name.empty() || name.starts_with("/dev/"))) return std::nullopt;
  const Handle memory(::open("/proc/self/mem", O_RDONLY | O_CLOEXEC));
  std::vector<std::byte> bytes(size);
  if (::pread(fd_of(memory), bytes.data(), size, static_cast<off_t>(address)) !=
      std::ssize(bytes)) {
    return std::nullopt;
  }
  return bytes;
}

std::optional<HeldInputs> held_inputs() {
  HeldInputs inputs;
  if (!add_open_files(inputs) || !add_mappings(inputs)) return std::nullopt;
  return inputs;
}

}  // namespace ringloader::ipc
