// A sample's sources are the files that its load opened, each with its size and times. As bytes,
// which records store, they are a counted name and an ipc::FileStamp for each file.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>

#include "ringloader/batch/bytes.hpp"
#include "ringloader/ipc/file.hpp"
#include "ringloader/ipc/library_opens.hpp"

namespace ringloader::engine {

bool sources_are_unchanged(ByteSpan sources);

/// A file's times move in ticks, so a second write within a tick leaves them as they were. Once the
/// tick is over, what is read belongs to the stamp for as long as the stamp holds.
void wait_for_end_of_tick(const ipc::FileStamp& stamp);

/// Collects the files that any thread of the process opens while this object lives.
class SourceWatch {
 public:
  static constexpr std::int64_t kAll = -1;

  SourceWatch();
  SourceWatch(const SourceWatch&) = delete;
  ~SourceWatch() { stop(); }

  static bool is_any_active();
  /// Call this just before a file is opened. It is an ipc::OpenObserver.
  static void note(const char* name, ipc::FileUse use);
  /// Where threads load a batch side by side, says at which of its places this thread works.
  static void work_on(std::int64_t place);

  void stop();
  /// The sources of the sample at this place, or of all. Call it after stop(). What the load
  /// itself has written is no source.
  Bytes sources(std::int64_t place) const;

 private:
  struct Opened {
    ipc::FileStamp stamp;
    std::set<std::int64_t> places;
    bool may_be_written = false;
  };

  std::map<std::string, Opened> opened_;
  std::set<std::string> replaced_;
};

}  // namespace ringloader::engine
