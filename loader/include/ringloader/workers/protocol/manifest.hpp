#pragma once

#include <vector>

#include "ringloader/batch/bytes.hpp"
#include "ringloader/memory/range_set.hpp"

namespace ringloader::engine {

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

  Bytes write() const;
  static Manifest read(ByteSpan bytes);
};

}  // namespace ringloader::engine
