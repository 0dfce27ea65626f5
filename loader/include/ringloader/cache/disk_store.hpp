// The records of one digest in a Directory.
//
// The digest's `about` file is a stored format, of little-endian 8-byte numbers:
//
//   "ringabt1" | series | size of the entries | their chained checksum | the header's checksum
//
// The entries follow, each counted. The first is a title. The others are sources (sources.hpp) that
// the dataset read once and kept, so that any later sample may depend on them. If one of those has
// changed, a new series begins, with a new random number, and records of another series are not
// served. The file's time is that of the digest's last use.
#pragma once

#include <atomic>
#include <set>

#include "ringloader/batch/payload.hpp"
#include "ringloader/cache/directory.hpp"
#include "ringloader/cache/spare_memory.hpp"

namespace ringloader::engine {

/// Any number of threads and processes may use one digest. A refusal by the OS is a
/// std::system_error.
class DiskStore {
 public:
  struct Options {
    std::filesystem::path directory;
    std::string digest;
    std::string title;
    std::optional<std::uint64_t> max_bytes;  ///< For the whole directory.
    /// Digests that nobody has used since this time, in nanoseconds since 1970, are outdated.
    std::int64_t since = 0;
  };

  /// What the `about` file says. Nothing if it is missing or damaged.
  static std::optional<std::string> title_of(const Directory& directory, const std::string& digest);

  explicit DiskStore(Options options);

  /// Deletes records until the directory is within max_bytes, the least recently used first.
  void trim() const;
  std::uint64_t max_bytes() const;
  Directory::Size size() const { return directory_.size(options_.digest); }

  std::optional<Payload> find(std::uint64_t index);
  /// `kept_sources` are those that the dataset has read and kept since the last call. False if
  /// there is no room, or if a kept source has changed.
  bool write(std::uint64_t index, const Draft& sample, ByteSpan sources,
             std::span<const ByteSpan> kept_sources);
  /// `find` checks them only once for each series. This drops the records if one has changed since.
  void check_kept_sources();
  void clear();

 private:
  void note_use();
  bool join_series(Directory::Usage& usage, std::uint64_t limit);
  bool add_kept_sources(Directory::Usage& usage);

  Options options_;
  Directory directory_;
  std::shared_ptr<SpareMemory> memory_ = std::make_shared<SpareMemory>();
  std::atomic<std::uint64_t> checked_series_{0};  // Its kept sources were unchanged.
  std::atomic<std::int64_t> next_note_{0};
  // The rest is guarded by the directory's lock.
  std::uint64_t written_series_ = 0;
  std::set<Bytes> entries_;
  std::vector<Bytes> kept_;
  std::size_t kept_in_series_ = 0;
};

}  // namespace ringloader::engine
