#include "ringloader/ipc/file.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>

#include "posix.hpp"

namespace ringloader::ipc {
namespace {

std::int64_t nanoseconds_of(const timespec& time) {
  return (std::int64_t{time.tv_sec} * 1'000'000'000) + time.tv_nsec;
}

bool belongs_to_other_user(const struct stat& status) {
  return status.st_uid != ::geteuid() && status.st_uid != 0;
}

// These make up inode numbers as they go: FUSE, 9P, FAT, exFAT, CIFS and SMB2. To ask may take a
// trip over the network, so each answer is kept, in the lowest bit below the device's number.
bool keeps_inodes(const std::string& name, dev_t device) {
  constexpr std::array<std::uint32_t, 6> kWithout{0x65735546, 0x01021997, 0x4D44,
                                                  0x2011BAB0, 0xFF534D42, 0xFE534D42};
  static constinit std::array<std::atomic<std::uint64_t>, 61> answers{};
  std::atomic<std::uint64_t>& kept = answers[device % answers.size()];
  if (const std::uint64_t answer = kept; answer / 2 == device) return answer % 2 != 0;
  struct statfs system{};
  if (::statfs(name.c_str(), &system) != 0) return false;
  const bool keeps = std::ranges::count(kWithout, static_cast<std::uint32_t>(system.f_type)) == 0;
  kept = (2 * device) + (keeps ? 1 : 0);
  return keeps;
}

}  // namespace

std::optional<FileStamp> stamp_of(const std::string& name, std::uint64_t* inode) {
  if (name.starts_with("/proc/") || name.starts_with("/sys/")) return std::nullopt;
  struct stat status{};
  if (::stat(name.c_str(), &status) != 0) return FileStamp();
  if (!S_ISREG(status.st_mode) && !S_ISDIR(status.st_mode)) return std::nullopt;
  if (inode != nullptr && keeps_inodes(name, status.st_dev)) *inode = status.st_ino;
  return FileStamp{status.st_size, nanoseconds_of(status.st_mtim), nanoseconds_of(status.st_ctim)};
}

bool is_folder(const std::string& name) {
  struct stat status{};
  return ::stat(name.c_str(), &status) == 0 && S_ISDIR(status.st_mode);
}

void touch(const std::filesystem::path& path) {
  std::error_code ignored;
  std::filesystem::last_write_time(path, std::filesystem::file_time_type::clock::now(), ignored);
}

std::string name_of(const std::filesystem::path& path) {
  return path.native();
}

std::optional<File> File::open_to_read(const std::filesystem::path& path) {
  Handle handle(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
  struct stat status{};
  if (!handle || ::fstat(fd_of(handle), &status) != 0 || belongs_to_other_user(status)) {
    return std::nullopt;
  }
  return File(std::move(handle));
}

File File::open_to_write(const std::filesystem::path& path) {
  const std::string need = "write " + path.native();
  const int flags = O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW;
  return File(own_or_throw(::open(path.c_str(), flags, S_IRUSR | S_IWUSR), need));
}

std::uint64_t File::size() const {
  struct stat status{};
  if (::fstat(fd_of(handle_), &status) != 0) throw_os_error("inspect a file");
  return static_cast<std::uint64_t>(status.st_size);
}

void File::resize(std::uint64_t size) const {
  if (uninterrupted([&] { return ::ftruncate(fd_of(handle_), static_cast<off_t>(size)); }) != 0) {
    throw_os_error("write to the disk");
  }
}

bool File::read(std::uint64_t offset, std::span<std::byte> target) const {
  for (std::size_t done = 0; done < target.size();) {
    const ssize_t count = uninterrupted([&] {
      return ::pread(fd_of(handle_), target.data() + done, target.size() - done,
                     static_cast<off_t>(offset + done));
    });
    if (count <= 0) return false;
    done += static_cast<std::size_t>(count);
  }
  return true;
}

void File::write(std::uint64_t offset, std::span<const std::byte> bytes) const {
  for (std::size_t done = 0; done < bytes.size();) {
    const ssize_t count = uninterrupted([&] {
      return ::pwrite(fd_of(handle_), bytes.data() + done, bytes.size() - done,
                      static_cast<off_t>(offset + done));
    });
    if (count <= 0) throw_os_error("write to the disk");
    done += static_cast<std::size_t>(count);
  }
}

void File::lock() const {
  if (uninterrupted([&] { return ::flock(fd_of(handle_), LOCK_EX); }) != 0) {
    throw_os_error("lock a file");
  }
}

void File::unlock() const {
  ::flock(fd_of(handle_), LOCK_UN);
}

void create_private_folder(const std::filesystem::path& path) {
  if (::mkdir(path.c_str(), S_IRWXU) != 0 && errno != EEXIST) {
    throw_os_error("create " + path.native());
  }
}

bool others_can_write(const std::filesystem::path& path) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) throw_os_error("inspect " + path.native());
  return (status.st_mode & (S_IWGRP | S_IWOTH)) != 0 || belongs_to_other_user(status);
}

}  // namespace ringloader::ipc
