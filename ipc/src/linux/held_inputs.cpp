#include "ringloader/ipc/held_inputs.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <system_error>

#include "maps.hpp"
#include "posix.hpp"
#include "ringloader/ipc/library_opens.hpp"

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
    std::string name = target_of_link(entry.path());
    if (name.empty() || is_our_memory(name)) continue;
    inputs.has_nameless_file |= name.ends_with(" (deleted)");
    inputs.files.push_back(std::move(name));
  }
  return !error;
}

void add_mappings(HeldInputs& inputs) {
  for (const MapsLine& line : read_maps()) {
    if (is_our_memory(line.path)) continue;
    // A write through a mapping need not change the times of a file.
    const bool is_memory = line.path.empty() || line.path.starts_with("/dev/") || line.is_deleted();
    if (line.is_shared && (line.is_writable || is_memory)) {
      const std::size_t size = line.end - line.begin;
      const std::string range = std::to_string(line.offset) + " " + std::to_string(size);
      inputs.memory.push_back(
          {line.file_id + " " + range, line.path, line.begin, size, line.is_writable});
    } else if (!is_memory && (inputs.files.empty() || inputs.files.back() != line.path)) {
      inputs.files.push_back(line.path);
    }
  }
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

std::optional<HeldInputs> held_inputs() try {
  HeldInputs inputs;
  if (!add_open_files(inputs)) return std::nullopt;
  add_mappings(inputs);
  return inputs;
} catch (const std::system_error&) {
  return std::nullopt;
}

}  // namespace ringloader::ipc
