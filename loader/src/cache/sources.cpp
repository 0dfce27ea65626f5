#include "ringloader/cache/sources.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

#include "ringloader/ipc/per_process.hpp"

namespace ringloader::engine {
namespace {

struct Watches {
  std::mutex mutex;
  std::vector<SourceWatch*> active;
};

// In a forked child it may count watches of the parent's, which only costs time.
constinit std::atomic<int> active_watches{0};
constinit thread_local std::int64_t place_of_thread = SourceWatch::kAll;

}  // namespace

void wait_for_end_of_tick(const ipc::FileStamp& stamp) {
  using namespace std::chrono_literals;
  const std::chrono::nanoseconds changed(std::max(stamp.changed, stamp.modified));
  const std::chrono::nanoseconds tick = changed % 1s == 0s ? 2000ms : 20ms;
  const auto left = changed + tick - std::chrono::system_clock::now().time_since_epoch();
  if (left > 0s && left <= 2 * tick) std::this_thread::sleep_for(left);
}

bool sources_are_unchanged(ByteSpan sources) {
  for (ByteReader reader(sources); reader.left() > 0;) {
    const ByteSpan name = reader.take(reader.get<std::uint64_t>());
    const auto stamp = reader.get<ipc::FileStamp>();
    if (ipc::stamp_of({reinterpret_cast<const char*>(name.data()), name.size()}) != stamp) {
      return false;
    }
  }
  return true;
}

SourceWatch::SourceWatch() {
  auto& watches = ipc::per_process<Watches>();
  const std::scoped_lock lock(watches.mutex);
  watches.active.push_back(this);
  ++active_watches;
}

void SourceWatch::stop() {
  auto& watches = ipc::per_process<Watches>();
  const std::scoped_lock lock(watches.mutex);
  active_watches -= static_cast<int>(std::erase(watches.active, this));
}

bool SourceWatch::is_any_active() {
  return active_watches > 0;
}

void SourceWatch::note(const char* name, ipc::FileUse use) {
  if (!is_any_active()) return;
  const bool replaces = use == ipc::FileUse::kReplace;
  const auto stamp = replaces ? std::nullopt : ipc::stamp_of(name);
  bool is_new = false;
  {
    auto& watches = ipc::per_process<Watches>();
    const std::scoped_lock lock(watches.mutex);
    for (SourceWatch* watch : watches.active) {
      if (replaces) watch->replaced_.insert(name);
      if (!stamp || watch->replaced_.contains(name)) continue;
      const auto [entry, is_first] = watch->opened_.try_emplace(name, Opened{*stamp, {}});
      entry->second.places.insert(place_of_thread);
      entry->second.may_be_written |= use == ipc::FileUse::kUpdate;
      is_new |= is_first;
    }
  }
  if (is_new) wait_for_end_of_tick(*stamp);
}

void SourceWatch::work_on(std::int64_t place) {
  place_of_thread = place;
}

Bytes SourceWatch::sources(std::int64_t place) const {
  ByteWriter writer;
  for (const auto& [name, opened] : opened_) {
    const bool is_its =
        place == kAll || opened.places.contains(kAll) || opened.places.contains(place);
    if (!is_its || replaced_.contains(name)) continue;
    if (opened.may_be_written && ipc::stamp_of(name) != opened.stamp) continue;
    writer.put_counted<char>(name);
    writer.put(opened.stamp);
  }
  return std::move(writer.bytes());
}

}  // namespace ringloader::engine
