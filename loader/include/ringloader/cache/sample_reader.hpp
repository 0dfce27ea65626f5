#pragma once

#include "ringloader/batch/decoder.hpp"
#include "ringloader/cache/record.hpp"

namespace ringloader::engine {

/// Hands out the storages of a sample. Each stays in its record until it is asked for, so that a
/// caller with memory of its own needs no copy in between.
class SampleReader {
 public:
  /// For a sample that has been read whole.
  explicit SampleReader(Payload sample) : payload_(std::move(sample)) {}
  /// With `pixels_in_place`, the pixels of its images are the store's, and must only be read.
  SampleReader(Record& record, bool pixels_in_place);

  /// For a Decoder. A storage that is still in the record has no data, and nor has a view of it.
  const Payload& payload() const { return payload_; }
  /// Reads the layout's storage, and points its view there.
  const Storage& take(Layout& layout);
  /// Copies the bytes that the layout's view reaches. It has no negative stride.
  void copy(const Layout& layout, std::byte* target) const;

 private:
  Payload payload_;
  Record* record_ = nullptr;
};

}  // namespace ringloader::engine
