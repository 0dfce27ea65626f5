#include "ringloader/cache/values.hpp"

#include <utility>

#include "ringloader/batch/regions.hpp"
#include "ringloader/cache/sources.hpp"
#include "ringloader/ipc/process.hpp"

namespace ringloader::engine {
namespace {

constinit thread_local SharedStores* innermost = nullptr;

std::shared_ptr<Store> open_store(const std::vector<std::int64_t>& address) {
  std::vector<ipc::Segment> segments;
  for (std::size_t at = 1; at + 1 < address.size(); at += 2) {
    segments.push_back(
        ipc::Segment::open(address[0], address[at], static_cast<std::size_t>(address[at + 1])));
  }
  return Store::attach(std::move(segments));
}

}  // namespace

RecordParts::RecordParts(const Draft& sample, ByteSpan sources) : spans{sources, sample.body} {
  for (const Draft::Source& source : sample.storages) {
    const std::byte* data = source.view.data;
    if (!source.view.is_row_major()) {
      data = packed.emplace_back(Storage::on_heap(source.view.dense_size())).data;
      copy_dense(packed.back().data, source.view);
    }
    spans.emplace_back(data, source.view.dense_size());
  }
}

std::shared_ptr<Record> store_draft(Store& store, std::uint64_t index, Generation generation,
                                    const Draft& draft, ByteSpan sources) {
  std::vector<std::uint64_t> sizes{sources.size(), draft.body.size()};
  for (const Draft::Source& source : draft.storages) sizes.push_back(source.view.dense_size());
  auto record = store.reserve(index, generation, std::move(sizes));
  if (record) record->write(RecordParts(draft, sources).spans);
  return record;
}

std::shared_ptr<Record> find_current(Store& store, std::uint64_t index, Generation generation) {
  auto record = store.look_up(index, generation);
  if (!record) return nullptr;
  Bytes sources(record->size(RecordParts::kSources));
  record->read(RecordParts::kSources, sources);
  if (sources_are_unchanged(sources)) return record;
  record->discard();
  return nullptr;
}

Payload payload_of(Record& record) {
  Payload stored{Bytes(record.size(RecordParts::kBody)), {}};
  record.read(RecordParts::kBody, stored.body);
  for (std::size_t part = RecordParts::kStorages; part < record.parts(); ++part) {
    stored.storages.push_back(record.take(part));
  }
  return rebuild_regions(std::move(stored));
}

Payload copy_of_sample(const Draft& draft) {
  Payload stored{draft.body, {}};
  for (const Draft::Source& source : draft.storages) {
    const Storage& copy = stored.storages.emplace_back(Storage::on_heap(source.view.dense_size()));
    copy_dense(copy.data, source.view);
  }
  return rebuild_regions(std::move(stored));
}

SharedStores::SharedStores(Addresses of_parent)
    : of_parent_(std::move(of_parent)), outer_(std::exchange(innermost, this)) {}

SharedStores::~SharedStores() {
  innermost = outer_;
}

std::shared_ptr<Store> SharedStores::create(const Store::Options& options) {
  if (innermost == nullptr) return Store::create(options);
  // The place is taken first, so that a refusal by the OS does not shift the stores after it.
  const std::size_t place = innermost->created_.size();
  innermost->created_.emplace_back();
  const Addresses& of_parent = innermost->of_parent_;
  const bool is_parents = place < of_parent.size() && !of_parent[place].empty();
  auto store = is_parents ? open_store(of_parent[place]) : Store::create(options);
  innermost->created_[place] = store;
  return store;
}

SharedStores::Addresses SharedStores::addresses() const {
  Addresses addresses(created_.size());
  for (std::size_t place = 0; place < created_.size(); ++place) {
    const auto store = created_[place].lock();
    if (!store) continue;
    addresses[place].push_back(ipc::this_process());
    for (const ipc::Segment* segment : store->segments()) {
      addresses[place].push_back(segment->handle().native());
      addresses[place].push_back(static_cast<std::int64_t>(segment->size()));
    }
  }
  return addresses;
}

}  // namespace ringloader::engine
