// What a fork means for objects and shared memory, whoever in the process calls it. On Windows,
// which has no fork, every answer here is the trivial one.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "ringloader/ipc/handle.hpp"

namespace ringloader::ipc {

/// Differs between a process and each child that it forks.
std::uint64_t incarnation();

/// Remembers the process that made it.
class Origin {
 public:
  bool inherited() const { return incarnation_ != incarnation(); }

 private:
  std::uint64_t incarnation_ = incarnation();
};

/// An object that a forked child never destroys: its threads, locks and workers are the parent's.
template <typename T, typename... Args>
std::shared_ptr<T> make_process_local(Args&&... args) {
  return {new T(std::forward<Args>(args)...), [origin = Origin()](T* object) {
            if (!origin.inherited()) delete object;
          }};
}

/// Forks are numbered from 0. A child forked between begin_exposure() and end_exposure() can read
/// whatever shared memory was exposed; both return the number that the next fork will get.
std::uint64_t begin_exposure();
std::uint64_t end_exposure();

/// In rising order, the forks made during an exposure whose child, or a child of that, may still
/// have this process's memory.
std::vector<std::uint64_t> living_forks();

/// The forks [first, end) that were made during one exposure.
struct ForkRange {
  std::uint64_t first = 0;
  std::uint64_t end = 0;

  bool empty() const { return first == end; }
  /// `living` is what living_forks() has returned.
  bool any_of(const std::vector<std::uint64_t>& living) const {
    const auto fork = std::ranges::lower_bound(living, first);
    return fork != living.end() && *fork < end;
  }
};

/// Holds a promise about later forks, until it is dropped.
using ForkRule = std::shared_ptr<void>;

/// Has each forked child close the handle at once. Drop the rule before the handle.
ForkRule close_in_children(NativeHandle handle);

/// Has forked children inherit the mapped pages, whatever a library has asked for them.
void keep_in_children(std::span<std::byte> pages);

std::size_t page_size();

/// Makes whole pages of a shared mapping behave as private memory: after a fork, neither side sees
/// the other's writes. `offset` is their place in `segment`, which nothing else may write while a
/// child can read them. Empty if the process has too many such ranges, since each can cost it a
/// mapping.
ForkRule keep_private(std::span<std::byte> pages, const Handle& segment, std::size_t offset);

}  // namespace ringloader::ipc
