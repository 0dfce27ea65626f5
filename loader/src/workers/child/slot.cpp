#include "ringloader/workers/child/slot.hpp"

#include <algorithm>
#include <system_error>

namespace ringloader::engine {

Payload Slot::open(const Task& task) {
  room_.assign(task.slot.begin(), task.slot.end());
  claims_.clear();
  manifest_ = {};
  shortfall_ = task.slot[0].size;
  return unflatten({mailbox_.chunk(task.slot[0].chunk)->at(task.slot[0]), task.request_size});
}

// From what is left of a piece, else from a claim that has been dropped, else from a new piece.
Extent Slot::carve(std::uint64_t size) {
  const auto fits = [&](const Extent& extent) { return extent.size >= size; };
  auto piece = std::ranges::find_if(room_, fits);
  if (piece == room_.end()) {
    const auto dropped = std::ranges::find_if(claims_, [&](const auto& entry) {
      return entry.second.reusable() && fits(entry.second.extent);
    });
    Extent more;
    if (dropped != claims_.end()) {
      more = dropped->second.extent;
      more.size = round_up(more.size, kAlignment);
      claims_.erase(dropped);
    } else {
      shortfall_ = size;
      more = ask_(size);
    }
    if (!fits(more)) {
      throw std::system_error(std::make_error_code(std::errc::not_enough_memory),
                              "ringloader could not get " + std::to_string(size) +
                                  " bytes of shared memory for a batch");
    }
    piece = room_.insert(room_.end(), more);
  }
  const Extent extent{piece->chunk, piece->offset, size};
  piece->offset += round_up(size, kAlignment);
  piece->size -= round_up(size, kAlignment);
  return extent;
}

Slot::Block Slot::allocate(std::uint64_t size) {
  const Extent extent = carve(size);
  Block block{extent, mailbox_.chunk(extent.chunk), {}};
  block.chunk->populate(extent);
  return block;
}

Storage Slot::claim(std::size_t size) {
  if (size < kLeastLeased) return Storage::on_heap(size);
  Block block = allocate(size);
  const auto holder = std::make_shared<std::shared_ptr<ChunkView>>(block.chunk);
  block.holder = holder;
  claims_.emplace(block.data(), block);
  return {block.data(), size, holder};
}

std::optional<Storage> Slot::claimed(const std::byte* data, std::size_t size) const {
  const auto claim = claims_.find(data);
  if (claim == claims_.end() || claim->second.extent.size != size) return std::nullopt;
  auto holder = claim->second.holder.lock();
  return holder ? std::optional(Storage{claim->second.data(), size, holder}) : std::nullopt;
}

Extent Slot::place(const View& view) {
  const std::size_t size = view.dense_size();
  if (size == 0) return {};
  if (const auto claim = claims_.find(view.data); claim != claims_.end()) {
    Block& block = claim->second;
    if (!block.packed && block.extent.size == size && view.is_row_major()) {
      block.packed = true;
      return block.extent;
    }
  }
  const Block block = allocate(size);
  copy_dense(block.data(), view);
  return block.extent;
}

void Slot::pack(Draft draft) {
  for (auto& [data, block] : claims_) block.packed = false;
  manifest_ = {.body = std::move(draft.body)};
  for (const Draft::Source& source : draft.storages) {
    manifest_.storages.push_back({place(source.view), source.is_tensor ? 1U : 0U});
  }
}

Extent Slot::seal() {
  std::vector<Block> kept;
  for (const auto& [data, block] : claims_) {
    if (!block.holder.expired()) kept.push_back(block);
  }
  for (const Block& block : kept) {
    manifest_.kept.push_back(block.extent);
    if (!block.packed) continue;
    const Extent copy = place(View::of({block.data(), block.extent.size}));
    std::ranges::find(manifest_.storages, block.extent, &Manifest::Entry::extent)->extent = copy;
  }
  for (const Block& block : kept_) {
    if (block.holder.expired()) {
      manifest_.released.push_back(block.extent);
    } else {
      kept.push_back(block);
    }
  }
  const Bytes bytes = manifest_.write();
  const Extent extent = place(View::of(bytes));
  kept_ = std::move(kept);
  claims_.clear();
  return extent;
}

bool Slot::holds_claims() const {
  return std::ranges::any_of(claims_,
                             [](const auto& entry) { return !entry.second.holder.expired(); });
}

}  // namespace ringloader::engine
