// A cache's directory, which any number of runs share. This is a stored format, in version 1:
//
//   ringloader-1/usage                           how many bytes the files take, and the one lock
//   ringloader-1/DIGEST/about                    see disk_store.hpp
//   ringloader-1/DIGEST/GROUP/INDEX.record       see record_file.hpp; GROUP is INDEX / 4096
//
// DIGEST is 32 hexadecimal digits, and stands for one state of one dataset. Readers take no lock. A
// file is created and given its size, or deleted, only under the lock. Its bytes are counted before
// it is created and after it is deleted, so a death can only leave the count too high, and the
// files are counted anew when there seems to be no room. Files of other names are never touched.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ringloader/ipc/file.hpp"

namespace ringloader::engine {

class Directory {
 public:
  class Usage;

  struct Size {
    std::uint64_t records = 0;
    std::uint64_t bytes = 0;  ///< Each file counts for a multiple of 4 KiB.
  };

  explicit Directory(const std::filesystem::path& path) : root_(path / "ringloader-1") {}

  /// Creates what is missing, for this user alone. Records can hold pickles, so a directory that
  /// others can write to is refused with a std::system_error.
  void create() const;

  std::filesystem::path about(const std::string& digest) const { return root_ / digest / "about"; }
  std::filesystem::path record(const std::string& digest, std::uint64_t index) const;

  /// From the least recently used to the most.
  std::vector<std::string> digests() const;
  /// Nanoseconds since 1970.
  std::int64_t last_use(const std::string& digest) const;
  Size size(const std::string& digest) const;
  /// Deletes all of our files.
  void clear() const;

 private:
  /// Calls `visit` for each of our files until it returns false. The `about` file is the last.
  void each_file(const std::string& digest,
                 const std::function<bool(const std::filesystem::path&)>& visit) const;

  std::filesystem::path root_;
};

/// The directory's lock, and what may be done only under it.
class Directory::Usage {
 public:
  explicit Usage(const Directory& directory);
  Usage(const Usage&) = delete;
  ~Usage();

  /// Half of what the disk could hold for the cache.
  std::uint64_t default_limit() const;
  /// Deletes records of digests other than `kept` that were last used before `time`, until a file
  /// of this size fits. False if it still does not.
  bool make_room(std::uint64_t size, std::uint64_t limit, const std::string& kept,
                 std::int64_t time);

  /// A new file, in place of any that has its name.
  ipc::File create(const std::filesystem::path& path, std::uint64_t size);
  void resize(const ipc::File& file, std::uint64_t size);
  void remove(const std::filesystem::path& path);
  /// Deletes the files of a digest, until no more than `target` bytes are used.
  void remove_digest(const std::string& digest, std::uint64_t target = 0);

 private:
  struct Fields {
    std::uint64_t bytes;
    std::int64_t next_count;  // The earliest time for counting the files again.
    std::uint64_t checksum;
  };

  void count();
  void save();

  const Directory& directory_;
  ipc::File file_;
  Fields fields_{};
};

}  // namespace ringloader::engine
