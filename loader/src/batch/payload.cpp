#include "ringloader/batch/payload.hpp"

#include <new>

namespace ringloader::engine {

// Aligned by hand: glibc's aligned allocations bypass its fast paths, and fragment the heap.
Storage Storage::on_heap(std::size_t size) {
  std::size_t space = size + kAlignment;
  void* start = ::operator new(space);
  std::shared_ptr<void> owner(start, [](void* memory) { ::operator delete(memory); });
  return {static_cast<std::byte*>(std::align(kAlignment, size, start, space)), size,
          std::move(owner)};
}

Storage Storage::copy_of(ByteSpan bytes) {
  Storage storage = on_heap(bytes.size());
  if (!bytes.empty()) std::memcpy(storage.data, bytes.data(), bytes.size());
  return storage;
}

std::size_t Payload::size() const {
  std::size_t total = body.size();
  for (const Storage& storage : storages) total += storage.size;
  return total;
}

Bytes flatten(const Draft& draft) {
  ByteWriter writer;
  writer.put_counted<std::byte>(draft.body);
  for (const Draft::Source& source : draft.storages) {
    const std::size_t size = source.view.dense_size();
    writer.put<std::uint64_t>(size);
    Bytes& bytes = writer.bytes();
    bytes.resize(bytes.size() + size);
    copy_dense(bytes.data() + bytes.size() - size, source.view);
  }
  return std::move(writer.bytes());
}

Payload unflatten(ByteSpan bytes) {
  ByteReader reader(bytes);
  Payload payload{reader.get_counted<std::byte>(), {}};
  while (reader.left() > 0) {
    payload.storages.push_back(Storage::copy_of(reader.take(reader.get<std::uint64_t>())));
  }
  return payload;
}

}  // namespace ringloader::engine
