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
//   kImage                     nothing; bytes that describe it follow, and an array of its pixels
//
// A sample's body begins with two tables (see regions.hpp):
//
//   a count, and that many numbers of storages that hold only pixels
//   a count of regions to rebuild, which are numbered after the storages. Each has its size, a
//   count
//     of views, and for each view a Header, a shape and strides, with its elements as the storage
//
// Samples are stored on disk, so the tags' numbers and what follows them must never change.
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
  kImage,
};

/// A batch only has to hold the same values, and is packed where that saves copying. A sample goes
/// on to a transform, whose result may depend on strides and on which parts share memory.
enum class Mode : bool { kBatch, kSample };

/// What an element is. The codes are the front end's own.
struct Element {
  std::uint32_t dtype = 0;
  std::uint32_t flags = 0;

  /// A flag that the encoder sets in a sample, where nothing else lies in the storage.
  static constexpr std::uint32_t kAlone = std::uint32_t{1} << 31;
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
