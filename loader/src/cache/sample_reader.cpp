#include "ringloader/cache/sample_reader.hpp"

#include "ringloader/batch/regions.hpp"
#include "ringloader/cache/values.hpp"

namespace ringloader::engine {

SampleReader::SampleReader(Record& record, bool pixels_in_place) : record_(&record) {
  Payload stored{Bytes(record.size(RecordParts::kBody)), {}};
  record.read(RecordParts::kBody, stored.body);
  const auto lent = pixels_in_place ? pixel_storages(stored.body) : std::vector<std::uint64_t>();
  const bool needs_all = has_regions_to_rebuild(stored.body);
  for (std::size_t part = RecordParts::kStorages; part < record.parts(); ++part) {
    if (std::ranges::find(lent, stored.storages.size()) != lent.end()) {
      stored.storages.push_back(record.lend(part));
    } else {
      stored.storages.push_back(needs_all ? record.take(part)
                                          : Storage{nullptr, record.size(part), nullptr});
    }
  }
  payload_ = rebuild_regions(std::move(stored));
}

const Storage& SampleReader::take(Layout& layout) {
  Storage& storage = payload_.storages[layout.header.storage];
  if (storage.data == nullptr && record_ != nullptr) {
    storage = record_->take(RecordParts::kStorages + layout.header.storage);
    layout.view.data = storage.data + layout.header.offset;
  }
  return storage;
}

void SampleReader::copy(const Layout& layout, std::byte* target) const {
  const std::size_t size = layout.view.reach();
  if (size == 0) return;
  if (layout.view.data != nullptr) {
    std::memcpy(target, layout.view.data, size);
  } else {
    record_->read(RecordParts::kStorages + layout.header.storage, {target, size},
                  layout.header.offset);
  }
}

}  // namespace ringloader::engine
