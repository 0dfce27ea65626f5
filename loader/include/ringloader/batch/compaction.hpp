#pragma once

#include <span>
#include <vector>

#include "ringloader/batch/view.hpp"

namespace ringloader::engine {

/// A part of a storage that is sent as a storage of its own, and the views that lie in it.
struct Part {
  struct Member {
    std::size_t view;  ///< Its place among those that were given.
    std::size_t offset;
    Dims strides;
  };

  View source;
  std::vector<Member> members;
};

/// Finds the parts of `storage` that the views need. Views that share an element are in one part,
/// and share it there too. No view may be empty, or have a negative stride.
std::vector<Part> compact(ByteSpan storage, std::span<const View> views);

}  // namespace ringloader::engine
