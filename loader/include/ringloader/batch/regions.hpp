// How the tensors and arrays of a sample are stored with their strides and their aliasing.
//
// Views whose memory overlaps form a region. A region is stored as the bytes that it spans or, if
// most of those belong to no view, as each view's elements. Either way it is rebuilt as one
// storage.
#pragma once

#include <span>
#include <vector>

#include "ringloader/batch/compaction.hpp"
#include "ringloader/batch/payload.hpp"

namespace ringloader::engine {

struct Region {
  const std::byte* start;  ///< Null where only the elements are stored.
  std::size_t size;
  std::vector<Part::Member> members;
};

/// No view may be empty. Throws std::invalid_argument for views that cannot be stored.
std::vector<Region> regions_of(std::span<const View> views);

/// The view without the repeats of a broadcast.
View unrepeated(View view);

/// The storages that hold only the pixels of an image, which nobody edits. `body` is a sample's.
std::vector<std::uint64_t> pixel_storages(ByteSpan body);

/// Whether rebuild_regions() reads the storages of the sample with this body.
bool has_regions_to_rebuild(ByteSpan body);

/// Rebuilds the regions of a stored sample, after which a Decoder can read it. It trusts nothing in
/// the body, and throws CorruptBatch.
Payload rebuild_regions(Payload stored);

}  // namespace ringloader::engine
