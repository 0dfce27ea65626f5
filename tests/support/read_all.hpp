#pragma once

#include <algorithm>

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
      if (std::ranges::find(view.shape, 0) != view.shape.end()) return 0;
      const std::byte* first = view.data;
      const std::byte* last = view.data + view.item_size - 1;
      for (std::size_t dim = 0; dim < view.shape.size(); ++dim) {
        (view.strides[dim] < 0 ? first : last) += (view.shape[dim] - 1) * view.strides[dim];
      }
      return std::to_integer<unsigned>(*first ^ *last);
    }
    case Tag::kImage:
      sum = read_all(decoder, depth + 1);
      return sum + read_all(decoder, depth + 1);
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
