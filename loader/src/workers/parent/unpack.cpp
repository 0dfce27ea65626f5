#include "ringloader/workers/parent/unpack.hpp"

#include <algorithm>

#include "ringloader/workers/protocol/manifest.hpp"

namespace ringloader::engine {
namespace {

// A range of the slot that stays in use: a large storage, or else one that the worker keeps.
struct Cut {
  Extent extent;
  Storage* storage;
};

// What a storage takes up in its slot.
Extent footprint(const Manifest::Entry& entry) {
  Extent extent = entry.extent;
  if (!has_own_pages(extent.size, entry.is_tensor != 0)) return extent;
  if (extent.offset % ipc::page_size() != 0 || extent.size > kMaxBatchSize) {
    throw CorruptBatch("an array is out of place");
  }
  extent.size = round_up(extent.size, ipc::page_size());
  return extent;
}

Lease& piece_with(SlotLeases& leases, const Extent& extent) {
  for (Lease& piece : leases) {
    const Extent& lent = piece.extent();
    if (extent.chunk == lent.chunk && extent.offset >= lent.offset && extent.offset < lent.end() &&
        extent.size <= lent.end() - extent.offset && extent.offset % kAlignment == 0) {
      return piece;
    }
  }
  throw CorruptBatch("it names memory outside its slot");
}

ByteSpan bytes_at(SlotLeases& leases, const Extent& extent) {
  if (extent.size == 0) return {};
  return {piece_with(leases, extent).chunk().mapping.data() + extent.offset, extent.size};
}

void check_disjoint(SlotLeases& leases, std::vector<Extent> extents) {
  std::erase_if(extents, [](const Extent& extent) { return extent.size == 0; });
  std::ranges::sort(extents);
  for (const Extent& extent : extents) piece_with(leases, extent);
  const auto overlap = [](const Extent& left, const Extent& right) {
    return left.chunk == right.chunk && left.end() > right.offset;
  };
  if (std::ranges::adjacent_find(extents, overlap) != extents.end()) {
    throw CorruptBatch("two of its storages overlap");
  }
}

// Cuts come in rising order, so what lies before one is free at once.
Lease cut_out(SlotLeases& leases, const Extent& extent) {
  Lease& piece = piece_with(leases, extent);
  piece.split(extent.offset - piece.extent().offset);
  return piece.split(round_up(extent.size, kAlignment));
}

void lease_to(Storage& storage, Lease cut) {
  const auto lease = std::make_shared<Lease>(std::move(cut));
  lease->expose();
  if (storage.is_tensor || lease->keep_private()) {
    storage = {lease->data(), storage.size, lease, lease.get(), storage.is_tensor};
  } else {
    storage = Storage::copy_of({lease->data(), storage.size});
  }
}

// Entries before the one wanted belong to batches that were never published.
std::shared_ptr<ipc::HandleQueue> take_handles(const ipc::HandleQueue& queue, std::uint64_t label) {
  while (auto entry = queue.pop()) {
    if (entry->label == label) return std::make_shared<ipc::HandleQueue>(std::move(entry->handle));
  }
  return nullptr;
}

}  // namespace

Payload unpack(SlotLeases& leases, const Extent& place, Kept& kept,
               const ipc::HandleQueue& handles) {
  // From here on only the private copy is read, so what has been checked cannot change.
  Manifest manifest = Manifest::read(bytes_at(leases, place));
  std::vector<Extent> named = manifest.kept;
  for (const Manifest::Entry& entry : manifest.storages) named.push_back(footprint(entry));
  check_disjoint(leases, std::move(named));

  Payload payload{std::move(manifest.body), std::vector<Storage>(manifest.storages.size())};
  if (manifest.handles != 0) payload.handles = take_handles(handles, manifest.handles);
  std::vector<Cut> cuts;
  for (const Extent& extent : manifest.kept) {
    if (extent.size > 0) cuts.push_back({extent, nullptr});
  }
  for (std::size_t index = 0; index < manifest.storages.size(); ++index) {
    const Manifest::Entry& entry = manifest.storages[index];
    const bool is_tensor = entry.is_tensor != 0;
    Storage& storage = payload.storages[index];
    storage.size = entry.extent.size;
    if (is_tensor ? storage.size >= kLeastLeased : has_own_pages(storage.size, false)) {
      cuts.push_back({footprint(entry), &storage});
    } else {
      storage = Storage::copy_of(bytes_at(leases, entry.extent));
    }
    storage.is_tensor = is_tensor;
  }

  for (const Extent& extent : manifest.released) kept.erase(extent);
  std::ranges::sort(cuts, {}, &Cut::extent);
  for (const auto& [extent, storage] : cuts) {
    if (storage == nullptr) {
      kept.emplace(extent, cut_out(leases, extent));
    } else {
      lease_to(*storage, cut_out(leases, extent));
    }
  }
  return payload;
}

}  // namespace ringloader::engine
