// Each fork during an exposure leaves the child a writable mapping of an empty file. The kernel
// refuses to seal that file until the child and all its descendants have exited or run another
// program. A descriptor would not do: a child that becomes a daemon closes those.
#include "ringloader/ipc/fork.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <set>

#include "posix.hpp"

namespace ringloader::ipc {
namespace {

constexpr int kReadWrite = PROT_READ | PROT_WRITE;
// A quarter of the mappings that Linux allows by default, at two for each range.
constexpr std::size_t kMostPrivateRanges = 8192;

struct Fork {
  std::uint64_t number;
  Handle token;  // Empty if none could be had: that child counts as living for good.
};

// It is shared until the first fork, so that a process that never forks pays nothing.
struct PrivateRange {
  std::span<std::byte> pages;
  int segment;
  off_t offset;
  bool copy_on_write = false;

  // Moving the mapping into place leaves the old one there if the new one is refused.
  void make_private() {
    const std::size_t size = pages.size();
    void* fresh = ::mmap(nullptr, size, kReadWrite, MAP_PRIVATE, segment, offset);
    if (fresh == MAP_FAILED) return;
    copy_on_write =
        ::mremap(fresh, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, pages.data()) != MAP_FAILED;
    if (!copy_on_write) ::munmap(fresh, size);
  }

  // The pages will be used again, so going on with private ones would give wrong data.
  void share_again() const {
    if (copy_on_write && ::mmap(pages.data(), pages.size(), kReadWrite, MAP_SHARED | MAP_FIXED,
                                segment, offset) == MAP_FAILED) {
      std::perror("ringloader could not map its shared memory again");
      std::abort();
    }
  }
};

struct ForkLog {
  std::mutex mutex;  // The handlers below hold it over a fork; the child starts a new log.
  std::uint64_t next_number = 0;
  std::size_t exposures = 0;
  std::vector<Fork> living;
  void* token_mapping = MAP_FAILED;
  std::set<int> unforked;
  std::map<std::byte*, PrivateRange> private_ranges;
  ForkLog* inherited = nullptr;

  void forget_the_dead() {
    std::erase_if(living, [](const Fork& fork) {
      return fork.token && ::fcntl(fd_of(fork.token), F_ADD_SEALS, F_SEAL_WRITE) == 0;
    });
  }
};

constinit std::atomic<std::uint64_t> current_incarnation{0};
constinit ForkLog* current_log = nullptr;

void before_fork() {
  ForkLog& log = *current_log;
  log.mutex.lock();
  log.forget_the_dead();
  if (log.exposures == 0) return;
  for (auto& [start, range] : log.private_ranges) {
    if (!range.copy_on_write) range.make_private();
  }
  Handle token(::memfd_create("fork", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  log.token_mapping = ::mmap(nullptr, 1, kReadWrite, MAP_SHARED, fd_of(token), 0);
  if (log.token_mapping == MAP_FAILED) token = {};
  log.living.push_back({log.next_number++, std::move(token)});
}

void after_fork_in_parent() {
  void* mapping = std::exchange(current_log->token_mapping, MAP_FAILED);
  if (mapping != MAP_FAILED) ::munmap(mapping, 1);
  current_log->mutex.unlock();
}

void after_fork_in_child() {
  ForkLog* parents = std::exchange(current_log, new ForkLog);
  current_log->inherited = parents;
  ++current_incarnation;
  parents->living.clear();
  for (const int fd : parents->unforked) ::close(fd);
  parents->mutex.unlock();
}

ForkLog& fork_log() {
  [[maybe_unused]] static const int installed = [] {
    current_log = new ForkLog;
    return ::pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
  }();
  return *current_log;
}

// A rule that runs `undo` on the locked log when it is dropped, except in a forked child.
template <typename Undo>
ForkRule rule_until(Undo undo) {
  return {&fork_log(), [undo, origin = Origin()](ForkLog* log) {
            if (origin.inherited()) return;
            const std::scoped_lock lock(log->mutex);
            undo(*log);
          }};
}

}  // namespace

std::uint64_t incarnation() {
  fork_log();
  return current_incarnation.load(std::memory_order_relaxed);
}

std::uint64_t begin_exposure() {
  ForkLog& log = fork_log();
  const std::scoped_lock lock(log.mutex);
  ++log.exposures;
  return log.next_number;
}

std::uint64_t end_exposure() {
  ForkLog& log = fork_log();
  const std::scoped_lock lock(log.mutex);
  --log.exposures;
  return log.next_number;
}

std::vector<std::uint64_t> living_forks() {
  ForkLog& log = fork_log();
  const std::scoped_lock lock(log.mutex);
  log.forget_the_dead();
  std::vector<std::uint64_t> numbers;
  numbers.reserve(log.living.size());
  for (const Fork& fork : log.living) numbers.push_back(fork.number);
  return numbers;
}

ForkRule close_in_children(NativeHandle handle) {
  const auto fd = static_cast<int>(handle);
  close_in_forks(fd);
  return rule_until([fd](ForkLog& log) { log.unforked.erase(fd); });
}

void keep_in_children(std::span<std::byte> pages) {
  ::madvise(pages.data(), pages.size(), MADV_DOFORK);
}

std::size_t page_size() {
  return static_cast<std::size_t>(::getpagesize());
}

ForkRule keep_private(std::span<std::byte> pages, const Handle& segment, std::size_t offset) {
  {
    ForkLog& log = fork_log();
    const std::scoped_lock lock(log.mutex);
    if (log.private_ranges.size() >= kMostPrivateRanges) return {};
    log.private_ranges.emplace(pages.data(),
                               PrivateRange{pages, fd_of(segment), static_cast<off_t>(offset)});
  }
  return rule_until([start = pages.data()](ForkLog& log) {
    log.private_ranges.extract(start).mapped().share_again();
  });
}

void close_in_forks(int fd) {
  ForkLog& log = fork_log();
  const std::scoped_lock lock(log.mutex);
  log.unforked.insert(fd);
}

void close_unforked(Handle handle) {
  ForkLog& log = fork_log();
  const std::scoped_lock lock(log.mutex);
  log.unforked.erase(fd_of(handle));
  handle = {};
}

}  // namespace ringloader::ipc
