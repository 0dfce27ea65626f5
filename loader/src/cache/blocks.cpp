#include "ringloader/cache/blocks.hpp"

namespace ringloader::engine {
namespace {

constexpr std::uint64_t kFree = 0;
constexpr std::uint64_t kBeingFreed = ~std::uint64_t{0};

constexpr std::uint64_t unpinned(Generation owner) {
  return std::uint64_t{owner} << 32;
}

constexpr Generation owner_of(std::uint64_t word) {
  return static_cast<Generation>(word >> 32);
}

bool pin_one(Word& word, Generation generation) {
  std::uint64_t seen = word.load();
  do {
    if (seen != kFree && owner_of(seen) != generation) return false;
  } while (!word.compare_exchange_weak(seen, (seen | unpinned(generation)) + 1));
  return true;
}

}  // namespace

bool Blocks::pin(Run run, Generation generation) const {
  for (std::uint64_t block = run.first; block < run.last; ++block) {
    if (!pin_one(words_[block], generation)) {
      unpin({run.first, block});
      return false;
    }
  }
  return true;
}

void Blocks::unpin(Run run) const {
  for (std::uint64_t block = run.first; block < run.last; ++block) {
    words_[block].fetch_sub(1);
    free_if_unused(block);
  }
}

void Blocks::sweep() const {
  for (std::uint64_t block = 0; block < words_.size(); ++block) free_if_unused(block);
}

// The word is read before the generation, so an owner that differs is an earlier one.
void Blocks::free_if_unused(std::uint64_t block) const {
  std::uint64_t seen = words_[block].load();
  if (seen == kFree || seen != unpinned(owner_of(seen)) || owner_of(seen) == current_()) return;
  if (!words_[block].compare_exchange_strong(seen, kBeingFreed)) return;
  segment_.give_back(start_ + (block * kSize), kSize);  // On Windows it stays, to be used again.
  words_[block].store(kFree);
}

}  // namespace ringloader::engine
