#include "ringloader/native/example_cache.hpp"

#include <chrono>
#include <cstdio>

#include "file_uses.hpp"
#include "ringloader/batch/batch_seeds.hpp"
#include "ringloader/cache/checksum.hpp"
#include "ringloader/cache/disk_store.hpp"
#include "ringloader/cache/sources.hpp"
#include "ringloader/cache/values.hpp"
#include "ringloader/ipc/this_process.hpp"
#include "serve.hpp"

namespace ringloader::detail {
namespace {

// What all the processes count in the store's notes.
enum CacheNote : std::size_t {
  kRepeatedLoads,  // Misses that were loaded twice, and came out the same.
  kGoodHits,       // Hits that were loaded again, and were the same.
  kAllHits,
  kRandomIndex,  // One more than the index of an example that did not repeat.
};

constexpr std::uint64_t kCheckedAtFirst = 8;
constexpr std::uint64_t kHitsForEachCheck = 64;

std::atomic<std::uint64_t> caches_cleared{0};
std::atomic<std::int64_t> threads_seen{0};

// This is a part of the stored format: a directory serves only an equal digest.
std::string digest_of_key(const std::string& key, std::uint64_t length) {
  const std::string name = "C++ " + std::to_string(length) + " " + key;
  const auto half = [&](std::uint64_t seed) -> unsigned long long {
    return engine::checksum(std::as_bytes(std::span(name)), seed);
  };
  char digits[33];
  std::snprintf(digits, sizeof digits, "%016llx%016llx", half(0), half(1));
  return digits;
}

[[noreturn]] void refuse_random_example(std::uint64_t index) {
  throw RandomExamples(
      "ringloader::cached() loaded example " + std::to_string(index) +
      " twice and got different values, so a cache would freeze the dataset's random draws. Move "
      "the random steps into a .map() over the cache, or pass CacheOptions().check(false).");
}

// Returns the load's sources. The files of other threads count too, unless they use a cache as
// well.
engine::Bytes load_watched(ExampleCache::Entry& entry) {
  observe_file_uses();
  engine::SourceWatch watch;
  {
    const CountsAsSource the_loads_files(true);
    entry.load();
  }
  watch.stop();
  engine::ByteWriter sources;
  sources.put_all<std::byte>(watch.sources(engine::SourceWatch::kAll));
  for (const auto& [name, held] : watch.held_sources()) sources.put_all<std::byte>(held);
  return std::move(sources.bytes());
}

}  // namespace

struct ExampleCache::Loaded {
  Writer writer{engine::Mode::kSample};
  engine::Draft draft;
  engine::Bytes sources;
  bool has_drawn = false;
};

ExampleCache::ExampleCache(Options options) : options_(std::move(options)) {
  if (options_.directory.empty() != options_.key.empty()) {
    throw std::invalid_argument(
        "ringloader::cached() takes a directory and a key together. The key stands for the "
        "dataset's data and code, so change it whenever they change");
  }
  if (!options_.directory.empty()) {
    options_.directory = std::filesystem::absolute(options_.directory);
    const std::chrono::nanoseconds now = std::chrono::system_clock::now().time_since_epoch();
    disk_ = std::make_shared<engine::DiskStore>(
        engine::DiskStore::Options{options_.directory, digest_of_key(options_.key, options_.length),
                                   options_.key, options_.max_bytes, now.count()});
    disk_->trim();
  }
  try {
    store_ = engine::SharedStores::create(
        {.length = disk_ ? 1 : options_.length, .max_bytes = disk_ ? 0 : options_.max_bytes});
  } catch (const std::system_error& error) {
    options_.warn(std::string("ringloader::cached() will load every example each time: ") +
                  error.what());
  }
}

std::optional<engine::Payload> ExampleCache::get(std::uint64_t index, Entry& entry) const {
  if (!store_ || index >= options_.length) {
    entry.load();
    return std::nullopt;
  }
  thread_local const std::int64_t place = threads_seen++;
  engine::SourceWatch::work_on(place);
  const CountsAsSource own_files(false);
  // Or a loop that catches the error would go on with the other examples frozen.
  if (const std::uint64_t random = store_->notes()[kRandomIndex]) refuse_random_example(random - 1);
  std::optional<engine::Payload> hit = find(index);
  if (!hit || !passes_spot_check(index, *hit, entry)) return miss(index, entry);
  store_->count_hit();
  return hit;
}

std::optional<engine::Payload> ExampleCache::find(std::uint64_t index) const {
  if (disk_) return disk_->find(index);
  const auto record = engine::find_current(*store_, index, store_->generation());
  return record ? std::optional(engine::payload_of(*record)) : std::nullopt;
}

// What an earlier run has stored is served unchecked only once a few hits have passed.
bool ExampleCache::passes_spot_check(std::uint64_t index, const engine::Payload& hit,
                                     Entry& entry) const {
  if (!options_.check) return true;
  const std::span<engine::Word> notes = store_->notes();
  // At even steps, a sequential sampler would have the same few examples checked in every epoch.
  const std::uint64_t hits = notes[kAllHits]++;
  const bool is_due = hits % kHitsForEachCheck ==
                      engine::derive_seed(0, hits / kHitsForEachCheck) % kHitsForEachCheck;
  if (!is_due && (!disk_ || notes[kGoodHits] >= kCheckedAtFirst)) return true;
  std::optional<Loaded> fresh;
  try {
    fresh = load(index, entry);
  } catch (const std::exception&) {
    return true;  // Storage that fails for a moment says nothing about the record.
  }
  try {
    if (fresh && entry.values_of(hit) == entry.values_of(engine::copy_of_sample(fresh->draft))) {
      ++notes[kGoodHits];
      return true;
    }
  } catch (const engine::CorruptBatch&) {  // NOLINT(bugprone-empty-catch): it is of another type.
  }
  drop_records();
  options_.warn("ringloader::cached() has dropped its records, since example " +
                std::to_string(index) + " is no longer what was stored." +
                (disk_ ? " Give the directory a new key whenever the dataset changes."
                       : " Call clear() whenever the dataset changes."));
  return false;
}

// A miss gives a copy too, so that a transform never edits a tensor of the dataset's own.
std::optional<engine::Payload> ExampleCache::miss(std::uint64_t index, Entry& entry) const {
  const std::span<engine::Word> notes = store_->notes();
  const engine::Generation generation = store_->count_miss();
  std::optional<Loaded> loaded = load(index, entry);
  if (loaded && options_.check && (loaded->has_drawn || notes[kRepeatedLoads] < kCheckedAtFirst)) {
    const engine::Bytes first = entry.values_of(engine::copy_of_sample(loaded->draft));
    const bool first_has_drawn = loaded->has_drawn;
    const engine::Bytes first_sources = std::move(loaded->sources);
    loaded = load(index, entry);
    if (!loaded) return std::nullopt;
    // The second load may have had no need to open a file again.
    if (loaded->sources != first_sources) {
      loaded->sources.insert(loaded->sources.end(), first_sources.begin(), first_sources.end());
    }
    engine::Payload second = engine::copy_of_sample(loaded->draft);
    if (entry.values_of(second) != first) {
      drop_records();
      notes[kRandomIndex] = index + 1;
      refuse_random_example(index);
    }
    // Among several threads, as under libtorch's loader, the draws may be another's.
    if (first_has_drawn && loaded->has_drawn && is_main_thread()) {
      warn_once("ringloader::cached() does not store example " + std::to_string(index) +
                ", since loading it draws random numbers.");
      return second;
    }
    ++notes[kRepeatedLoads];
  }
  if (!loaded) return std::nullopt;
  try {
    if (disk_) {
      disk_->write(index, loaded->draft, loaded->sources, {});
    } else if (const auto record = engine::store_draft(*store_, index, generation, loaded->draft,
                                                       loaded->sources)) {
      record->publish();
      return engine::payload_of(*record);
    }
  } catch (const std::system_error& error) {
    warn_once("ringloader::cached() cannot store example " + std::to_string(index) + ": " +
              error.what());
  }
  return engine::copy_of_sample(loaded->draft);
}

std::optional<ExampleCache::Loaded> ExampleCache::load(std::uint64_t index, Entry& entry) const {
  Loaded loaded;
  const auto random_state = [&] { return std::pair(entry.random_state(), ipc::rand_position()); };
  const auto before = random_state();
  loaded.sources = load_watched(entry);
  loaded.has_drawn = random_state() != before;
  try {
    entry.write(loaded.writer);
    loaded.draft = loaded.writer.encoder().finish();
  } catch (const std::exception& error) {
    warn_once("ringloader::cached() cannot store example " + std::to_string(index) + ": " +
              error.what());
    return std::nullopt;
  }
  return loaded;
}

void ExampleCache::drop_records() const {
  store_->notes()[kRepeatedLoads] = 0;
  store_->notes()[kGoodHits] = 0;
  if (disk_) disk_->clear();
  store_->drop_records();
}

void ExampleCache::warn_once(const std::string& text) const {
  if (store_->claim_warning()) options_.warn(text);
}

CacheInfo ExampleCache::info() const {
  CacheInfo info = store_ ? store_->info() : CacheInfo();
  if (!disk_) return info;
  const engine::Directory::Size size = disk_->size();
  return {info.hits, info.misses, size.records, size.bytes, disk_->max_bytes()};
}

void ExampleCache::clear() const {
  ++caches_cleared;
  if (disk_) disk_->clear();
  if (!store_) return;
  store_->clear();
  store_->notes()[kRepeatedLoads] = 0;
  store_->notes()[kRandomIndex] = 0;
}

std::uint64_t ExampleCache::clears() {
  return caches_cleared;
}

}  // namespace ringloader::detail
