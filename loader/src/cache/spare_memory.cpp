#include "ringloader/cache/spare_memory.hpp"

#include "ringloader/ipc/this_process.hpp"

namespace ringloader::engine {

SpareMemory::~SpareMemory() {
  for (const std::atomic<Storage*>& block : blocks_) delete block.load();
}

Storage SpareMemory::allocate(std::size_t size) {
  constexpr std::size_t kLeastKept = std::size_t{1} << 20;
  if (size < kLeastKept) return Storage::on_heap(size);
  std::unique_ptr<Storage> block;
  for (std::atomic<Storage*>& place : blocks_) {
    block.reset(place.exchange(nullptr));
    if (block && size <= block->size && block->size / 2 < size) break;
    delete place.exchange(block.release());  // Another thread may have put one there.
  }
  if (!block) {
    block = std::make_unique<Storage>(Storage::on_heap(size));
    ipc::prefault({block->data, size});
  }
  std::byte* const data = block->data;
  const auto give_back = [owner = weak_from_this()](Storage* freed) {
    std::unique_ptr<Storage> owned(freed);
    if (const auto spares = owner.lock()) spares->keep(std::move(owned));
  };
  return {data, size, std::shared_ptr<Storage>(block.release(), give_back)};
}

// It takes an empty place, or else each of the places in turn.
void SpareMemory::keep(std::unique_ptr<Storage> block) {
  Storage* const kept = block.release();
  for (std::atomic<Storage*>& place : blocks_) {
    if (Storage* empty = nullptr; place.compare_exchange_strong(empty, kept)) return;
  }
  delete blocks_[next_++ % blocks_.size()].exchange(kept);
}

}  // namespace ringloader::engine
