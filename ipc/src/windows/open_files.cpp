#include "ringloader/ipc/open_files.hpp"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "ringloader/ipc/this_process.hpp"
#include "win32.hpp"

namespace ringloader::ipc {
namespace {

// No documented call lists a process's handles. Their values are small multiples of four, and
// free ones are used again, so a long run of free values means that no more follow.
std::deque<NativeHandle> handles_in_use() {
  constexpr int kLongRun = 256;
  std::deque<NativeHandle> handles;
  for (NativeHandle value = 4, unused = 0; unused < kLongRun; value += 4) {
    DWORD flags = 0;
    unused = ::GetHandleInformation(raw(value), &flags) != 0 ? 0 : unused + 1;
    if (unused == 0) handles.push_back(value);
  }
  return handles;
}

// Windows serialises the calls on a handle that was opened for synchronous use. So this waits for
// as long as another thread's read of that handle is pending, which on a pipe may be for ever.
std::optional<FileId> file_behind(NativeHandle handle) {
  BY_HANDLE_FILE_INFORMATION file{};
  if (::GetFileType(raw(handle)) != FILE_TYPE_DISK ||
      ::GetFileInformationByHandle(raw(handle), &file) == 0 ||
      (file.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY) != 0) {
    return std::nullopt;
  }
  return FileId{file.dwVolumeSerialNumber,
                (std::uint64_t{file.nFileIndexHigh} << 32) | file.nFileIndexLow};
}

constexpr std::uint64_t kNoVolume = ~std::uint64_t{0};

// Asks about handles on a thread of its own, so that the caller can give up on one.
class HandleProbe {
 public:
  // Adds the files that it finds. If a handle keeps it waiting, the probe stays with that one and
  // is returned, and the later ones are left in `handles`.
  static std::shared_ptr<HandleProbe> run(std::deque<NativeHandle>& handles,
                                          std::set<FileId>& files) {
    constexpr std::chrono::milliseconds kLongestAnswer{100};
    auto probe = std::make_shared<HandleProbe>();
    auto& pending = probe->pending_;
    pending.swap(handles);
    std::unique_lock lock(probe->mutex_);
    start_thread("ringloader-files", [probe] { probe->ask(); }).detach();
    for (std::size_t before = 0; !pending.empty() && pending.size() != before;) {
      before = pending.size();
      probe->done_.wait_for(lock, kLongestAnswer, [&] { return pending.empty(); });
    }
    files.merge(probe->files_);
    if (pending.empty()) return nullptr;
    files.emplace(kNoVolume, static_cast<std::uint64_t>(pending.front()));
    handles.assign(pending.begin() + 1, pending.end());
    pending.resize(1);
    return probe;
  }

  std::optional<NativeHandle> waits_for() {
    const std::scoped_lock lock(mutex_);
    return pending_.empty() ? std::nullopt : std::optional(pending_.front());
  }

 private:
  void ask() {
    std::unique_lock lock(mutex_);
    while (!pending_.empty()) {
      const NativeHandle handle = pending_.front();
      lock.unlock();
      const std::optional<FileId> file = file_behind(handle);
      lock.lock();
      if (file) files_.insert(*file);
      pending_.pop_front();
    }
    done_.notify_one();
  }

  std::mutex mutex_;
  std::condition_variable done_;
  std::deque<NativeHandle> pending_;
  std::set<FileId> files_;
};

}  // namespace

// A handle that gives no answer may be a file's, so it counts as one, on a volume that no disk has.
// It is not asked again while the first question is open.
std::set<FileId> open_files() {
  static std::mutex mutex;
  static std::vector<std::shared_ptr<HandleProbe>> probes;
  const std::scoped_lock lock(mutex);
  std::deque<NativeHandle> handles = handles_in_use();
  std::set<FileId> files;
  const auto has_finished = [&](const std::shared_ptr<HandleProbe>& probe) {
    const std::optional<NativeHandle> handle = probe->waits_for();
    if (!handle) return true;
    files.emplace(kNoVolume, static_cast<std::uint64_t>(*handle));
    std::erase(handles, *handle);
    return false;
  };
  std::erase_if(probes, has_finished);
  while (!handles.empty()) {
    if (const auto probe = HandleProbe::run(handles, files)) probes.push_back(probe);
  }
  return files;
}

// Only a forked worker exits without running more code, and Windows has none.
bool close_open_files() {
  return false;
}

}  // namespace ringloader::ipc
