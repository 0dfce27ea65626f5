#include "ringloader/workers/child/slot.hpp"

#include <algorithm>
#include <system_error>

namespace ringloader::engine {

Payload Slot::open(const Task& task) {
  room_.assign(task.slot.begin(), task.slot.end());
  task_ = task.id;
  manifest_ = {};
  shortfall_ = task.slot[0].size;
  return unflatten({mailbox_.chunk(task.slot[0].chunk)->at(task.slot[0]), task.request_size});
}

void Slot::note_dropped() {
  for (const Claims::Dropped& dropped : claims_.take_dropped()) {
    const auto claim = claimed_.find(dropped.data);
    if (claim != claimed_.end() && claim->second.extent == dropped.extent) {
      claim->second.held = false;
    } else {
      released_.push_back(dropped.extent);
    }
  }
}

// From what is left of a piece, else from a claim that has been dropped, else from a new piece.
Extent Slot::carve(std::uint64_t size) {
  const auto fits = [&](const Extent& extent) { return extent.size >= size; };
  auto piece = std::ranges::find_if(room_, fits);
  if (piece == room_.end()) {
    note_dropped();
    const auto dropped = std::ranges::find_if(claimed_, [&](const auto& entry) {
      return !entry.second.held && !entry.second.packed && fits(entry.second.extent);
    });
    Extent more;
    if (dropped != claimed_.end()) {
      more = dropped->second.extent;
      more.size = round_up(more.size, kAlignment);
      claimed_.erase(dropped);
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

Slot::Block Slot::allocate(std::uint64_t size, bool own_pages) {
  const std::uint64_t page = own_pages ? ipc::page_size() : kAlignment;
  Extent extent = carve(own_pages ? round_up(size, page) + page - kAlignment : size);
  extent = {extent.chunk, round_up(extent.offset, page), size};
  Block block{extent, mailbox_.chunk(extent.chunk)};
  block.chunk->populate(extent);
  return block;
}

Storage Slot::claim(std::size_t size) {
  if (size < kLeastLeased || !is_open()) return Storage::on_heap(size);
  Block block = allocate(size);
  block.held = true;
  claimed_.emplace(block.data(), block);
  return {block.data(), size, claims_.hold(block.extent, block.chunk)};
}

// A batch's handles have a queue of their own, so that they cost the parent one descriptor while
// the batch waits, and are closed if it is dropped.
std::optional<std::uint64_t> Slot::attach(ipc::NativeHandle handle) {
  if (!is_open()) return std::nullopt;
  if (!attached_) {
    auto [reading_end, writing_end] = ipc::HandleQueue::open();
    if (!to_parent_.push(task_, reading_end.handle().native())) return std::nullopt;
    attached_ = std::move(writing_end);
  }
  if (!attached_->push(attached_count_, handle)) return std::nullopt;
  return attached_count_++;
}

Extent Slot::place(const View& view, bool is_tensor) {
  const std::size_t size = view.dense_size();
  if (size == 0) return {};
  const bool own_pages = has_own_pages(size, is_tensor);
  if (const auto claim = claimed_.find(view.data); claim != claimed_.end() && !own_pages) {
    Block& block = claim->second;
    if (!block.packed && block.extent.size == size && view.is_row_major()) {
      block.packed = true;
      return block.extent;
    }
  }
  const Block block = allocate(size, own_pages);
  copy_dense(block.data(), view);
  return block.extent;
}

void Slot::pack(Draft draft) {
  for (auto& [data, block] : claimed_) block.packed = false;
  manifest_ = {.body = std::move(draft.body)};
  for (const auto& [view, is_tensor] : draft.storages) {
    manifest_.storages.push_back({place(view, is_tensor), is_tensor ? 1U : 0U});
  }
}

Extent Slot::seal() {
  note_dropped();
  std::vector<Block> kept;
  for (const auto& [data, block] : claimed_) {
    if (block.held) kept.push_back(block);
  }
  // From here on they count as an earlier task's, so none is used again if it is dropped now.
  for (const Block& block : kept) claimed_.erase(block.data());
  keeps_claims_ = !kept.empty();
  manifest_.released = released_;
  for (const Block& block : kept) {
    manifest_.kept.push_back(block.extent);
    if (!block.packed) continue;
    const Extent copy = place(View::of({block.data(), block.extent.size}));
    std::ranges::find(manifest_.storages, block.extent, &Manifest::Entry::extent)->extent = copy;
  }
  manifest_.handles = attached_ ? task_ : 0;
  const Extent extent = place(View::of(manifest_.write()));
  released_.erase(released_.begin(), released_.begin() + std::ssize(manifest_.released));
  return extent;
}

bool Slot::close() {
  const bool held =
      std::ranges::any_of(claimed_, [](const auto& entry) { return entry.second.held; });
  task_ = 0;
  claimed_.clear();
  attached_.reset();
  attached_count_ = 0;
  return std::exchange(keeps_claims_, false) || held;
}

}  // namespace ringloader::engine
