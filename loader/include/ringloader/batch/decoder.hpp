#pragma once

#include "ringloader/batch/format.hpp"
#include "ringloader/batch/payload.hpp"
#include "ringloader/batch/view.hpp"

namespace ringloader::engine {

/// A tensor or array, every element of which lies inside its storage.
struct Layout {
  Header header;
  View view;
};

/// Whether a view that begins at `offset` has all its elements within `size` bytes.
bool lies_within(const View& view, std::uint64_t offset, std::uint64_t size);

/// Reads the format of format.hpp: tag(), then the call that the tag stands for. It trusts nothing
/// in the body, and throws CorruptBatch.
class Decoder {
 public:
  /// A sample's payload is what rebuild_regions() has returned.
  explicit Decoder(const Payload& payload, Mode mode = Mode::kBatch)
      : payload_(payload), body_(payload.body), mode_(mode) {}

  Tag tag();
  void expect(Tag wanted);

  std::int64_t integer() { return body_.get<std::int64_t>(); }
  double real() { return body_.get<double>(); }
  ByteSpan blob() { return body_.take(body_.get<std::uint64_t>()); }
  std::vector<std::int64_t> indices() { return body_.get_counted<std::int64_t>(); }
  /// A container's length, which is no more than the rest of the body can hold.
  std::size_t length();
  /// A kAgain's or a kHandle's number, which is below `named`.
  std::size_t reference(std::size_t named);
  Layout layout();

  const Storage& storage(const Layout& layout) const {
    return payload_.storages[layout.header.storage];
  }

 private:
  const Payload& payload_;
  ByteReader body_;
  Mode mode_;
  bool is_at_array_ = false;
};

}  // namespace ringloader::engine
