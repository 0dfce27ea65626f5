// What a cache of encoded samples needs beside the store.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "ringloader/cache/record.hpp"

namespace ringloader::engine {

/// What a record holds: a sample's sources (see sources.hpp), its body, and its storages.
struct RecordParts {
  enum Place : std::size_t { kSources, kBody, kStorages };

  RecordParts(const Draft& sample, ByteSpan sources);

  std::vector<ByteSpan> spans;
  std::vector<Storage> packed;  ///< Copies of the storages that have gaps.
};

/// Writes a record, which has yet to be published. Null where Store::reserve() gives none.
std::shared_ptr<Record> store_draft(Store& store, std::uint64_t index, Generation generation,
                                    const Draft& draft, ByteSpan sources = {});
/// Null if there is no such record. One whose sources have changed is discarded.
std::shared_ptr<Record> find_current(Store& store, std::uint64_t index, Generation generation);
/// What store_draft() was given, in memory that is the caller's own.
Payload payload_of(Record& record);
/// The same for a sample that is not stored.
Payload copy_of_sample(const Draft& draft);

/// A spawned worker makes its dataset anew, and must not make new stores with it. While one of
/// these objects lives, the stores that its thread creates are noted or, in a worker, opened
/// instead.
class SharedStores {
 public:
  /// For each store, its process, and then the handle and the size of each of its segments.
  using Addresses = std::vector<std::vector<std::int64_t>>;

  explicit SharedStores(Addresses of_parent = {});
  SharedStores(const SharedStores&) = delete;
  ~SharedStores();

  static std::shared_ptr<Store> create(const Store::Options& options);
  /// Of the stores that have been created. One that has ended since has an empty address.
  Addresses addresses() const;

 private:
  Addresses of_parent_;
  std::vector<std::weak_ptr<Store>> created_;
  SharedStores* outer_;
};

}  // namespace ringloader::engine
