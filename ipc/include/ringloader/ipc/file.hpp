// Files on disk that several processes, and several machines, use at once.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>

#include "ringloader/ipc/handle.hpp"

namespace ringloader::ipc {

/// What changes when a file is written or replaced. Times are nanoseconds since 1970.
struct FileStamp {
  std::int64_t size = -1;  ///< It is -1 for a file that is not there.
  std::int64_t modified = 0;
  std::int64_t changed = 0;  ///< No program can set this one back.

  bool operator==(const FileStamp&) const = default;
};

/// How much later than a file's time the write may have been. A file system that keeps whole
/// seconds, or even ones, has rounded it down.
constexpr std::int64_t rounding_of(std::int64_t file_time) {
  constexpr std::int64_t kSecond = 1'000'000'000;
  return file_time % kSecond == 0 ? 2 * kSecond : 0;
}

/// Nothing for a device, a pipe or a file that the kernel makes up. On Windows `name` is UTF-8.
/// `inode` is set where the file system keeps it from one mount to the next, and not on Windows.
std::optional<FileStamp> stamp_of(const std::string& name, std::uint64_t* inode = nullptr);
bool is_folder(const std::string& name);
/// Sets the time of a file's last write to the present, by the precise clock, if the OS allows it.
void touch(const std::filesystem::path& path);
/// The form in which stamp_of() takes a path.
std::string name_of(const std::filesystem::path& path);

/// Any process may delete the file while it is open. A refusal by the OS is a std::system_error.
class File {
 public:
  /// Nothing if the file cannot be opened, or belongs to another user.
  static std::optional<File> open_to_read(const std::filesystem::path& path);
  /// Creates the file if it is not there.
  static File open_to_write(const std::filesystem::path& path);

  std::uint64_t size() const;
  void resize(std::uint64_t size) const;
  /// False if the file ends too soon, or cannot be read.
  bool read(std::uint64_t offset, std::span<std::byte> target) const;
  void write(std::uint64_t offset, std::span<const std::byte> bytes) const;

  /// Excludes every other File that locks the same file. The death of the process unlocks it.
  void lock() const;
  void unlock() const;

 private:
  explicit File(Handle handle) : handle_(std::move(handle)) {}

  Handle handle_;
};

/// Creates a folder that only this user can enter, unless it is there. Its parent must be.
void create_private_folder(const std::filesystem::path& path);
/// Whether users other than this one and the administrator can put files into the folder.
bool others_can_write(const std::filesystem::path& path);

}  // namespace ringloader::ipc
