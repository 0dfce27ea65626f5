#include "ringloader/ipc/this_process.hpp"

#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <memory>
#include <mutex>
#include <string_view>

#include "ringloader/ipc/per_process.hpp"

namespace ringloader::ipc {
namespace {

bool user_tuned_malloc() {
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text(*entry);
    if (text.starts_with("MALLOC_MMAP_") || text.starts_with("MALLOC_TRIM_") ||
        text.starts_with("MALLOC_TOP_PAD_") ||
        (text.starts_with("GLIBC_TUNABLES=") && text.find("glibc.malloc.") != text.npos)) {
      return true;
    }
  }
  return false;
}

class AllSignalsBlocked {
 public:
  AllSignalsBlocked() {
    sigset_t all;
    ::sigfillset(&all);
    ::pthread_sigmask(SIG_SETMASK, &all, &before_);
  }
  AllSignalsBlocked(const AllSignalsBlocked&) = delete;
  ~AllSignalsBlocked() { ::pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

struct SpareRandStates {
  std::mutex mutex;
  alignas(std::int32_t) std::array<char, 8> for_look{};
  alignas(std::int32_t) std::array<char, 128> for_scope{};  // At this size, it draws as by default.
};

}  // namespace

// With another allocator preloaded, these settings reach a heap that nothing uses.
void reuse_heap() {
  if (user_tuned_malloc()) return;
  constexpr int kLargestThreshold = 32 << 20;  // Older versions of glibc refuse more.
  ::mallopt(M_MMAP_THRESHOLD, kLargestThreshold);
  ::mallopt(M_TRIM_THRESHOLD, std::numeric_limits<int>::max());
}

void trim_heap() {
  ::malloc_trim(0);
}

// The state is shown only to one who puts another in its place. Its first word is then the place in
// a table, whose first entry comes next and changes with each round.
std::uint64_t rand_position() {
  auto& spare = per_process<SpareRandStates>();
  const std::scoped_lock lock(spare.mutex);
  char* const state = ::initstate(1, spare.for_look.data(), spare.for_look.size());
  std::uint64_t position = 0;
  std::memcpy(&position, state, sizeof position);
  ::setstate(state);
  return position;
}

// Where scopes overlap, only the first puts the program's state back.
RandScope::RandScope(unsigned seed) {
  auto& spare = per_process<SpareRandStates>();
  const std::scoped_lock lock(spare.mutex);
  char* const state = ::initstate(seed, spare.for_scope.data(), spare.for_scope.size());
  saved_ = state != spare.for_scope.data() ? reinterpret_cast<std::uintptr_t>(state) : 0;
}

RandScope::~RandScope() {
  const std::scoped_lock lock(per_process<SpareRandStates>().mutex);
  if (saved_ != 0) ::setstate(reinterpret_cast<char*>(saved_));
}

std::size_t usable_cores() {
  cpu_set_t cores;
  if (::sched_getaffinity(0, sizeof cores, &cores) != 0) return std::thread::hardware_concurrency();
  return static_cast<std::size_t>(CPU_COUNT(&cores));
}

// Large pages are asked for from the size at which NumPy asks for them. Either advice may be
// refused.
void prefault(std::span<std::byte> memory) {
  constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which old C libraries do not name.
  if (memory.size() < (std::size_t{4} << 20)) return;
  const auto page = static_cast<std::size_t>(::getpagesize());
  void* start = memory.data();
  std::size_t size = memory.size();
  std::align(page, page, start, size);
  ::madvise(start, size / page * page, MADV_HUGEPAGE);
  ::madvise(start, size / page * page, kPopulateWrite);
}

std::thread start_thread(const char* name, std::function<void()> body) {
  const AllSignalsBlocked inherited_by_the_thread;
  return std::thread([name, body = std::move(body)] {
    ::pthread_setname_np(::pthread_self(), name);
    body();
  });
}

}  // namespace ringloader::ipc
