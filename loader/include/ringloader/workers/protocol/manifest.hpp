#pragma once

#include <vector>

#include "ringloader/batch/bytes.hpp"
#include "ringloader/ipc/fork.hpp"
#include "ringloader/memory/range_set.hpp"

namespace ringloader::engine {

/// An array of this size has whole pages to itself, so that the parent can keep it private across
/// forks, as an unpickled one would be. A smaller one is copied out of its slot.
inline bool has_own_pages(std::uint64_t size, bool is_tensor) {
  return !is_tensor && size >= 16 * ipc::page_size();
}

/// A worker's record of how it has used a slot.
struct Manifest {
  struct Entry {
    Extent extent;
    std::uint64_t is_tensor;
  };

  std::vector<Entry> storages;
  std::vector<Extent> kept;      ///< Ranges to which the worker still refers.
  std::vector<Extent> released;  ///< Ranges that it kept earlier and has let go of.
  Bytes body;
  std::uint64_t handles = 0;  ///< If not 0, the label under which the batch's handles are queued.

  Bytes write() const;
  static Manifest read(ByteSpan bytes);
};

}  // namespace ringloader::engine
