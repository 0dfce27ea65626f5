// A sample's sources are the files that its load used, each with its size and times. As bytes,
// which records store, they are a counted name and an ipc::FileStamp for each file. A size of -2
// matches any folder, and one of -3 any file. If such a name is a symbolic link, the stamp's
// `modified` is a checksum of its target. Any other stamp may have the low 62 bits of the file's
// inode number taken off its earlier time, and matches with or without that.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <thread>

#include "ringloader/batch/bytes.hpp"
#include "ringloader/ipc/file.hpp"
#include "ringloader/ipc/library_opens.hpp"

namespace ringloader::engine {

/// If this thread is in a load, as with one cache inside another, they become its sources too.
bool sources_are_unchanged(ByteSpan sources);

/// By name, each of the sources that is a file or a folder with its size and times.
std::map<std::string, Bytes> files_among(ByteSpan sources);

/// A file's times move in ticks, so a second write within a tick leaves them as they were. Once the
/// tick is over, what is read belongs to the stamp for as long as the stamp holds.
void wait_for_end_of_tick(const ipc::FileStamp& stamp);

/// Collects the files that any thread of the process uses while this object lives.
class SourceWatch {
 public:
  static constexpr std::int64_t kAll = -1;

  SourceWatch();
  SourceWatch(const SourceWatch&) = delete;
  ~SourceWatch() { stop(); }

  static bool is_any_active();
  /// Call these just before a file is used. They make an ipc::FileObserver.
  static void note(const char* name, ipc::FileUse use);
  static void note_read(int descriptor);
  /// For a file that a library holds open, and may have in its buffers.
  static void note_held(const std::string& name);
  /// Where threads load a batch side by side, says at which of its places this thread works.
  static void work_on(std::int64_t place);

  void stop();
  /// Takes back a test for a folder. Call it after stop().
  void forget_folder(const std::string& name);
  /// The sources of the sample at this place, or of all, but for the held ones. What the load
  /// itself has written is no source.
  Bytes sources(std::int64_t place) const;
  /// By name, each source that a native library has read and still holds open. The library may
  /// serve later loads from its buffers.
  std::map<std::string, Bytes> held_sources() const;

 private:
  friend bool sources_are_unchanged(ByteSpan sources);

  struct Used {
    ipc::FileStamp stamp;
    std::set<std::int64_t> places;
    ipc::FileUse use;  // The last in the order of ipc::FileUse.
  };

  static void hold(const std::string& name, int descriptor);
  bool add(const std::string& name, const ipc::FileStamp& stamp, ipc::FileUse use);
  void put_source(ByteWriter& writer, const std::string& name, const Used& used) const;

  std::map<std::string, Used> used_;
  std::map<std::string, int> held_;  // With their descriptors.
  std::int64_t place_;
  std::int64_t start_;
  std::thread::id thread_ = std::this_thread::get_id();
};

}  // namespace ringloader::engine
