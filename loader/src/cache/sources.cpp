#include "ringloader/cache/sources.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <string_view>
#include <utility>
#include <vector>

#include "ringloader/cache/checksum.hpp"
#include "ringloader/ipc/per_process.hpp"

namespace ringloader::engine {
namespace {

using ipc::FileStamp;
using ipc::FileUse;

constexpr std::int64_t kAnyFolder = -2;  // These are sizes.
constexpr std::int64_t kAnyFile = -3;
constexpr std::string_view kSqliteLog = "-wal";
constexpr int kUnknownDescriptor = -1;

struct Source {
  std::string name;
  FileStamp stamp;

  static Source read(ByteReader& reader) {
    const ByteSpan name = reader.take(reader.get<std::uint64_t>());
    return {{reinterpret_cast<const char*>(name.data()), name.size()}, reader.get<FileStamp>()};
  }
};

struct Watches {
  std::mutex mutex;
  std::vector<SourceWatch*> active;
};

// In a forked child it may count watches of the parent's, which only costs time.
constinit std::atomic<int> active_watches{0};
constinit thread_local std::int64_t place_of_thread = SourceWatch::kAll;

template <typename Visit>
void each_watch(const Visit& visit) {
  auto& watches = ipc::per_process<Watches>();
  const std::scoped_lock lock(watches.mutex);
  for (SourceWatch* watch : watches.active) visit(*watch);
}

bool is_plain_file(const std::string& name) {
  return ipc::stamp_of(name).value_or(FileStamp()).size >= 0 && !ipc::is_folder(name);
}

// Where a link leads counts too, since Path.resolve() goes on from there.
FileStamp stamp_of_presence(const std::string& name, std::int64_t kind) {
  const std::string target = ipc::target_of_link(name);
  if (target.empty()) return {.size = kind};
  const std::uint64_t sum = checksum(std::as_bytes(std::span(target)), 0);
  return {.size = kind, .modified = static_cast<std::int64_t>(sum)};
}

bool is_presence(const FileStamp& stamp) {
  return stamp.size == kAnyFolder || stamp.size == kAnyFile;
}

std::optional<FileStamp> stamp_of_source(const std::string& name) {
  // SQLite's and LMDB's readers write their lock files, and create and delete an empty log.
  if (name.ends_with("/lock.mdb")) return std::nullopt;
  for (const std::string_view ending : {"-shm", "-lock"}) {
    if (name.ends_with(ending) && is_plain_file(name.substr(0, name.size() - ending.size()))) {
      return std::nullopt;
    }
  }
  std::uint64_t inode = 0;
  auto stamp = ipc::stamp_of(name, &inode);
  if (stamp && stamp->size == 0 && name.ends_with(kSqliteLog)) return FileStamp();
  // A link or a move may bring another file that was written in the same tick.
  if (stamp && inode != 0) {
    std::int64_t& earlier = stamp->modified <= stamp->changed ? stamp->modified : stamp->changed;
    earlier -= static_cast<std::int64_t>(inode % (std::uint64_t{1} << 62));
  }
  return stamp;
}

bool matches(const std::string& name, const FileStamp& stamp) {
  if (!is_presence(stamp)) return stamp_of_source(name) == stamp || ipc::stamp_of(name) == stamp;
  const bool is_there = stamp.size == kAnyFolder ? ipc::is_folder(name) : is_plain_file(name);
  return is_there && (stamp.modified == 0 || stamp_of_presence(name, stamp.size) == stamp);
}

std::chrono::nanoseconds time_since_1970() {
  return std::chrono::system_clock::now().time_since_epoch();
}

std::chrono::nanoseconds end_of_tick(const FileStamp& stamp) {
  constexpr std::int64_t kTick = 20'000'000;
  const std::int64_t changed = std::max(stamp.changed, stamp.modified);
  return std::chrono::nanoseconds(changed + std::max(kTick, ipc::rounding_of(changed)));
}

}  // namespace

void wait_for_end_of_tick(const FileStamp& stamp) {
  using namespace std::chrono_literals;
  const std::chrono::nanoseconds left = end_of_tick(stamp) - time_since_1970();
  if (left > 0s && left <= 4s) std::this_thread::sleep_for(left);
}

std::map<std::string, Bytes> files_among(ByteSpan sources) {
  std::map<std::string, Bytes> files;
  for (ByteReader reader(sources); reader.left() > 0;) {
    const ByteSpan rest = sources.last(reader.left());
    const Source source = Source::read(reader);
    const ByteSpan bytes = rest.first(rest.size() - reader.left());
    if (source.stamp.size >= 0) files[source.name] = Bytes(bytes.begin(), bytes.end());
  }
  return files;
}

bool sources_are_unchanged(ByteSpan sources) {
  for (ByteReader reader(sources); reader.left() > 0;) {
    const Source source = Source::read(reader);
    if (!matches(source.name, source.stamp)) return false;
    if (!SourceWatch::is_any_active()) continue;
    each_watch([&](SourceWatch& watch) {
      const bool is_outer = watch.thread_ == std::this_thread::get_id() ||
                            (watch.place_ == SourceWatch::kAll && place_of_thread != watch.place_);
      const FileUse use = is_presence(source.stamp) ? FileUse::kTest : FileUse::kRead;
      if (is_outer) watch.add(source.name, source.stamp, use);
    });
  }
  return true;
}

SourceWatch::SourceWatch() : place_(place_of_thread), start_(time_since_1970().count()) {
  auto& watches = ipc::per_process<Watches>();
  const std::scoped_lock lock(watches.mutex);
  watches.active.push_back(this);
  ++active_watches;
}

void SourceWatch::stop() {
  {
    auto& watches = ipc::per_process<Watches>();
    const std::scoped_lock lock(watches.mutex);
    if (std::erase(watches.active, this) == 0) return;
    --active_watches;
  }
  std::erase_if(held_, [](const auto& held) {
    if (held.second == kUnknownDescriptor) return false;
    const std::string name = ipc::name_of_descriptor(held.second);
    return held.first != name && held.first != name + std::string(kSqliteLog);
  });
}

void SourceWatch::forget_folder(const std::string& name) {
  const auto found = used_.find(name);
  if (found != used_.end() && found->second.stamp.size == kAnyFolder) used_.erase(found);
}

bool SourceWatch::is_any_active() {
  return active_watches > 0;
}

// Returns whether this is the first read. A test learns no more than the stamp holds.
bool SourceWatch::add(const std::string& name, const FileStamp& stamp, FileUse use) {
  if (place_ != kAll && place_of_thread != place_ && place_of_thread != kAll) return false;
  auto [entry, is_new] = used_.try_emplace(name, Used{stamp, {}, use});
  Used& used = entry->second;
  if (used.use == FileUse::kTest && use != FileUse::kTest) {
    used.stamp = stamp;  // The load may have had the file made.
    is_new = true;
  }
  used.places.insert(place_of_thread);
  used.use = std::max(used.use, use);
  return is_new && used.use != FileUse::kTest && used.use != FileUse::kReplace;
}

void SourceWatch::note(const char* name, FileUse use) {
  if (!is_any_active()) return;
  const std::string text = name;
  auto stamp = use == FileUse::kReplace ? FileStamp() : stamp_of_source(text);
  if (!stamp) return;
  if (use == FileUse::kTest && stamp->size >= 0) {
    if (ipc::is_folder(text)) {
      stamp = stamp_of_presence(text, kAnyFolder);
    } else if (text.ends_with(".py")) {  // Python tests for modules, and for a warning's source.
      stamp = stamp_of_presence(text, kAnyFile);
    }
  }
  bool is_new = false;
  each_watch([&](SourceWatch& watch) { is_new |= watch.add(text, *stamp, use); });
  if (is_new) wait_for_end_of_tick(*stamp);
}

void SourceWatch::note_read(int descriptor) {
  if (!is_any_active()) return;
  const std::string name = ipc::name_of_descriptor(descriptor);
  if (name.starts_with('/')) hold(name, descriptor);
}

void SourceWatch::note_held(const std::string& name) {
  hold(name, kUnknownDescriptor);
}

void SourceWatch::hold(const std::string& name, int descriptor) {
  note(name.c_str(), FileUse::kUpdate);
  const auto mark = [&](const std::string& held) {
    bool is_new = false;
    each_watch([&](SourceWatch& watch) {
      if (!watch.used_.contains(held)) return;
      is_new |= watch.held_.insert_or_assign(held, descriptor).second;
    });
    return is_new;
  };
  if (!mark(name)) return;
  // SQLite writes to the log in place of the database, and does not read a log that is empty.
  if (const std::string log = name + std::string(kSqliteLog); is_plain_file(log)) {
    note(log.c_str(), FileUse::kUpdate);
    mark(log);
  }
}

void SourceWatch::work_on(std::int64_t place) {
  place_of_thread = place;
}

void SourceWatch::put_source(ByteWriter& writer, const std::string& name, const Used& used) const {
  if (used.use == FileUse::kReplace) return;
  if (used.use == FileUse::kUpdate && stamp_of_source(name) != used.stamp) return;
  // What was made during the load, and is gone again, was a temporary file.
  const bool may_be_new = is_presence(used.stamp) || end_of_tick(used.stamp).count() > start_;
  if (may_be_new && used.stamp != FileStamp() && ipc::stamp_of(name) == FileStamp()) return;
  // What was tested for and then written, through a descriptor that was open, is a log or the like.
  const bool is_output =
      used.use == FileUse::kTest && used.stamp.size >= 0 && stamp_of_source(name) != used.stamp;
  writer.put_counted<char>(name);
  writer.put(is_output ? stamp_of_presence(name, kAnyFile) : used.stamp);
}

Bytes SourceWatch::sources(std::int64_t place) const {
  const std::scoped_lock lock(ipc::per_process<Watches>().mutex);
  ByteWriter writer;
  for (const auto& [name, used] : used_) {
    const bool is_its = place == kAll || used.places.contains(kAll) || used.places.contains(place);
    if (is_its && !held_.contains(name)) put_source(writer, name, used);
  }
  return std::move(writer.bytes());
}

std::map<std::string, Bytes> SourceWatch::held_sources() const {
  const std::scoped_lock lock(ipc::per_process<Watches>().mutex);
  std::map<std::string, Bytes> sources;
  for (const auto& [name, descriptor] : held_) {
    ByteWriter writer;
    put_source(writer, name, used_.at(name));
    if (!writer.bytes().empty()) sources[name] = std::move(writer.bytes());
  }
  return sources;
}

}  // namespace ringloader::engine
