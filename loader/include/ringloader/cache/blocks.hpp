// The room for a cache's records is divided into blocks, so that clear() can free memory while
// other processes still read and write. Each block has one word, which holds the generation that
// owns it and a count of pins:
//
//   free  ->  owned, pinned by a writer  <->  owned, with no pin  ->  being freed  ->  free
//
// A block is freed once its generation is over and it has no pin. A process that dies with a pin,
// or while it frees a block, costs that block and nothing else.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <span>

#include "ringloader/ipc/segment.hpp"

namespace ringloader::engine {

/// Counts a cache's calls of clear(), from 1.
using Generation = std::uint32_t;
/// A word that several processes share.
using Word = std::atomic<std::uint64_t>;
static_assert(Word::is_always_lock_free);

class Blocks {
 public:
  static constexpr std::uint64_t kSize = std::uint64_t{2} << 20;

  /// The blocks from `first` up to, and without, `last`.
  struct Run {
    std::uint64_t first = 0;
    std::uint64_t last = 0;

    static Run under(std::uint64_t offset, std::uint64_t size) {
      return {offset / kSize, (offset + size + kSize - 1) / kSize};
    }
  };

  /// The first block lies at `start` in the segment. `current` gives the present generation.
  Blocks(const ipc::Segment& segment, std::uint64_t start, std::span<Word> words,
         std::function<Generation()> current)
      : segment_(segment), start_(start), words_(words), current_(std::move(current)) {}

  /// Pins all of the run or, if some block belongs to another generation, none of it.
  bool pin(Run run, Generation generation) const;
  void unpin(Run run) const;
  /// Frees every block that can be freed.
  void sweep() const;

 private:
  void free_if_unused(std::uint64_t block) const;

  const ipc::Segment& segment_;
  std::uint64_t start_;
  std::span<Word> words_;
  std::function<Generation()> current_;
};

}  // namespace ringloader::engine
