// A batch is a body and a list of storages. The body is one value in prefix notation: a tag, then
//
//   kNone, kFalse, kTrue       nothing
//   kInt, kFloat               8 bytes
//   kText, kBytes, kOpaque     a count and that many bytes
//   kIndices                   a count and that many 8-byte integers
//   kList, kTuple              a count, and that many values follow
//   kDict                      a count, and that many keys and values follow in turn
//   kTensor, kArray            a Header, then the shape and the strides, each counted
//   kHandle                    the place of a handle among those that came with the batch
//   kNamed                     nothing; the value that follows gets the next number from 0
//   kAgain                     the number of an earlier value, which is here too
//
// Both ends run the same build, and nothing in this format is ever stored.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ringloader::engine {

enum class Tag : std::uint8_t {
  kNone,
  kFalse,
  kTrue,
  kInt,
  kFloat,
  kText,
  kBytes,
  kOpaque,
  kIndices,
  kList,
  kTuple,
  kDict,
  kTensor,
  kArray,
  kHandle,
  kNamed,
  kAgain,
};

/// What an element is. The codes are the front end's own.
struct Element {
  std::uint32_t dtype = 0;
  std::uint32_t flags = 0;
};

struct Header {
  std::uint64_t storage;
  std::uint64_t offset;  ///< In bytes.
  std::uint64_t item_size;
  Element element;
};

/// Containers nest no deeper in the body. Python pickles what does.
inline constexpr std::size_t kMaxDepth = 100;

}  // namespace ringloader::engine
