#pragma once

#include "ringloader/batch/decoder.hpp"

namespace ringloader::test {

/// Reads a whole value as a front end would, and touches the first and last byte of every view.
inline unsigned read_all(engine::Decoder& decoder, std::size_t depth = 0) {
  using engine::Tag;
  if (depth > engine::kMaxDepth) throw engine::CorruptBatch("it is nested too deeply");
  unsigned sum = 0;
  switch (const Tag tag = decoder.tag()) {
    case Tag::kInt:
    case Tag::kFloat:
      return static_cast<unsigned>(decoder.integer());
    case Tag::kText:
    case Tag::kBytes:
    case Tag::kOpaque:
      for (const std::byte value : decoder.blob()) sum += std::to_integer<unsigned>(value);
      return sum;
    case Tag::kIndices:
      return static_cast<unsigned>(decoder.indices().size());
    case Tag::kList:
    case Tag::kTuple:
    case Tag::kDict:
      for (auto left = decoder.length() * (tag == Tag::kDict ? 2 : 1); left > 0; --left) {
        sum += read_all(decoder, depth + 1);
      }
      return sum;
    case Tag::kTensor:
    case Tag::kArray: {
      const engine::View view = decoder.layout().view;
      if (view.reach() == 0) return 0;
      return std::to_integer<unsigned>(view.data[0] ^ view.data[view.reach() - 1]);
    }
    case Tag::kNamed:
      return read_all(decoder, depth + 1);
    case Tag::kHandle:
    case Tag::kAgain:
      return static_cast<unsigned>(decoder.reference(4));
    default:
      return 0;
  }
}

}  // namespace ringloader::test
