#include "ringloader/cache/store.hpp"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <system_error>
#include <tuple>

#include "ringloader/cache/record.hpp"
#include "ringloader/ipc/available_memory.hpp"
#include "ringloader/memory/range_set.hpp"

namespace ringloader::engine {
namespace {

constexpr std::uint64_t kTablePage = 4096;
constexpr std::uint64_t kEntriesInPage = kTablePage / sizeof(Word);
constexpr std::uint64_t kLeastEntries = std::uint64_t{1} << 16;

// A size or an offset, which is a multiple of kAlignment, and the generation for which it holds.
// The two fit in one word, and so change together.
struct Stamped {
  static constexpr int kValueBits = 40;
  static constexpr std::uint64_t kMostBytes = std::uint64_t{kAlignment} << kValueBits;
  static constexpr Generation kLastGeneration = (Generation{1} << (64 - kValueBits)) - 1;

  Generation generation;
  std::uint64_t bytes;

  static Stamped of(std::uint64_t word) {
    return {static_cast<Generation>(word >> kValueBits), (word * kAlignment) % kMostBytes};
  }
  std::uint64_t word() const {
    return (std::uint64_t{generation} << kValueBits) | (bytes / kAlignment);
  }
};

template <typename T>
std::span<T> array_at(const ipc::Mapping& view, std::uint64_t offset, std::uint64_t count) {
  return {reinterpret_cast<T*>(view.data() + offset), count};
}

}  // namespace

struct Store::Layout {
  std::uint64_t blocks;
  std::uint64_t entries;

  // Room costs nothing until it is written, and there is more of it than max_bytes, because
  // records from before a clear() may still be held. The table has an entry for every index, also
  // if the dataset grows, unless there are more indices than records could ever fit.
  static Layout of(std::uint64_t length, std::uint64_t max_bytes) {
    const auto most = std::min<std::uint64_t>(
        {max_bytes, 4 * std::uint64_t{ipc::available_memory()}, Stamped::kMostBytes / 8});
    const std::uint64_t entries = std::min(2 * length, most / kAlignment) + kLeastEntries;
    return {(4 * most / Blocks::kSize) + 64, round_up(entries, kEntriesInPage)};
  }

  static constexpr std::uint64_t kWords = 1024;  // The header comes before them.
  std::uint64_t flags() const { return kWords + (blocks * sizeof(Word)); }
  std::uint64_t table() const { return round_up(flags() + (entries / kEntriesInPage), kTablePage); }
  std::uint64_t start() const {
    return round_up(table() + (entries * sizeof(Word)), Blocks::kSize);
  }
  std::uint64_t end() const { return start() + (blocks * Blocks::kSize); }
};

struct Store::Header {
  Layout layout;
  std::uint64_t max_bytes;
  std::uint64_t copies;
  Word used;    // Stamped. Its generation is the store's.
  Word cursor;  // Stamped. Where the next record goes.
  Word owner;   // A generation, and in the place of a Stamped's bytes a part of its digest.
  Word owner_since;
  Word holders;  // The processes that have created or attached the store, and not released it.
  std::atomic<bool> warned;
  std::array<Word, 80> notes;
  alignas(64) Word hits;
  Word misses;
  Word lookups;
};

Store::Store(ipc::Segment segment, const Layout& layout, std::shared_ptr<Budget> budget)
    : segment_(std::move(segment)),
      view_(segment_, ipc::Access::kReadWrite, 0, layout.start()),
      copier_(segment_),
      budget_(std::move(budget)),
      header_(array_at<Header>(view_, 0, 1).front()),
      backed_(array_at<std::atomic<bool>>(view_, layout.flags(), layout.entries / kEntriesInPage)),
      table_(array_at<Word>(view_, layout.table(), layout.entries)),
      start_(layout.start()),
      blocks_(segment_, start_, array_at<Word>(view_, Layout::kWords, layout.blocks),
              [this] { return generation(); }) {
  static_assert(sizeof(Header) <= Layout::kWords);
}

std::shared_ptr<Store> Store::create(const Options& options) {
  const auto budget = options.max_bytes ? nullptr : Budget::of_this_process();
  const std::uint64_t max_bytes = budget ? budget->limit() / options.copies : *options.max_bytes;
  const Layout layout = Layout::of(options.length, max_bytes);
  std::shared_ptr<Store> store(new Store(ipc::Segment::reserve(layout.end()), layout, budget));
  store->is_released_ = true;  // Until its header can be touched.
  store->segment_.back(store->view_, 0, layout.table());
  store->is_released_ = false;
  Header& header = store->header_;
  header.layout = layout;
  header.max_bytes = max_bytes;
  header.copies = options.copies;
  header.used = Stamped{1, 0}.word();
  header.holders = 1;
  return store;
}

std::shared_ptr<Store> Store::attach(std::vector<ipc::Segment> segments) {
  Layout layout{};
  ipc::SegmentCopier(segments.at(0)).read(0, std::as_writable_bytes(std::span(&layout, 1)));
  auto budget = segments.size() > 1 ? std::make_shared<Budget>(std::move(segments[1])) : nullptr;
  std::shared_ptr<Store> store(new Store(std::move(segments[0]), layout, std::move(budget)));
  ++store->header_.holders;
  return store;
}

Store::~Store() {
  delete readable_.load();
  release();
}

void Store::release() {
  if (origin_.inherited() || is_released_.exchange(true)) return;
  if (--header_.holders == 0) drop_records();
}

std::vector<const ipc::Segment*> Store::segments() const {
  if (!budget_) return {&segment_};
  return {&segment_, &budget_->segment()};
}

std::shared_ptr<Record> Store::find(std::uint64_t index) {
  auto record = look_up(index, generation());
  if (record) count_hit();
  return record;
}

std::shared_ptr<Record> Store::look_up(std::uint64_t index, Generation generation) {
  const Stamped found = Stamped::of(entry(index));
  if (found.generation != generation || generation != this->generation()) return nullptr;
  std::shared_ptr<Record> record(new Record(shared_from_this(), index, generation));
  return record->open(found.bytes) ? record : nullptr;
}

std::uint64_t Store::count_hit() {
  header_.hits.fetch_add(1, std::memory_order_relaxed);
  return header_.lookups.fetch_add(1, std::memory_order_relaxed);
}

Generation Store::count_miss() {
  header_.lookups.fetch_add(1, std::memory_order_relaxed);
  header_.misses.fetch_add(1, std::memory_order_relaxed);
  return generation();
}

std::shared_ptr<Record> Store::reserve(std::uint64_t index, Generation generation,
                                       std::vector<std::uint64_t> sizes) {
  if (Stamped::of(entry(index)).generation == generation) return nullptr;
  std::shared_ptr<Record> record(new Record(shared_from_this(), index, generation));
  const std::uint64_t size = record->lay_out(std::move(sizes));
  if (!charge(generation, size)) return nullptr;  // A death from here on loses `size` bytes.
  const auto offset = allocate(generation, size);
  if (!offset) {
    refund(generation, size);
    return nullptr;
  }
  record->offset_ = *offset;
  record->pinned_ = Blocks::Run::under(*offset, size);
  record->unpublished_ = true;
  return record;
}

void Store::clear() {
  drop_records();
  header_.hits = 0;
  header_.misses = 0;
  header_.lookups = 0;
}

// The owner is read before the generation, so a generation cannot get a second owner.
Generation Store::claim(std::uint64_t digest, std::uint64_t since) {
  while (true) {
    std::uint64_t seen = header_.owner.load();
    const Generation current = generation();
    const std::uint64_t wanted =
        Stamped{current, (digest * kAlignment) % Stamped::kMostBytes}.word();
    if (seen == wanted) return current;
    if (Stamped::of(seen).generation == current) {
      if (since <= header_.owner_since) return 0;
      end_generation(current);
    } else if (header_.owner.compare_exchange_strong(seen, wanted)) {
      header_.owner_since = since;
      return current;
    }
  }
}

// One write ends the generation. What a death leaves undone after it, the next call does.
void Store::end_generation(Generation ending) {
  std::uint64_t seen = header_.used.load();
  const Stamped next{(ending % Stamped::kLastGeneration) + 1, 0};
  do {
    if (Stamped::of(seen).generation != ending) return;  // Another process has been faster.
  } while (!header_.used.compare_exchange_weak(seen, next.word()));
  give_to_budget(Stamped::of(seen).bytes);
  // The numbers of generations come round again, so no old entry may stay.
  each_entry([&](Word& entry) {
    std::uint64_t old = entry.load();
    if (Stamped::of(old).generation != generation()) entry.compare_exchange_strong(old, 0);
  });
  Record::unpin_after_forks();
  blocks_.sweep();
}

Generation Store::generation() const {
  return Stamped::of(header_.used).generation;
}

std::pair<std::uint64_t, std::uint64_t> Store::counts() const {
  return {header_.hits, header_.misses};
}

std::span<Word> Store::notes() const {
  return header_.notes;
}

CacheInfo Store::info() const {
  const Stamped used = Stamped::of(header_.used);
  CacheInfo info{header_.hits, header_.misses, 0, used.bytes, header_.max_bytes};
  each_entry([&](const Word& entry) {
    if (Stamped::of(entry).generation == used.generation) ++info.samples;
  });
  return info;
}

bool Store::claim_warning() {
  return !header_.warned.exchange(true);
}

std::byte* Store::readable_blocks() {
  if (ipc::Mapping* seen = readable_.load(); seen == nullptr) {
    try {
      auto fresh = std::make_unique<ipc::Mapping>(segment_, ipc::Access::kReadOnly);
      if (readable_.compare_exchange_strong(seen, fresh.get())) std::ignore = fresh.release();
    } catch (const std::system_error&) {
      return nullptr;
    }
  }
  return readable_.load()->data() + start_;
}

void Store::read_head(std::uint64_t offset, std::span<std::byte> target) const {
  if (const ipc::Mapping* view = readable_.load()) {
    std::copy_n(view->data() + start_ + offset, target.size(), target.data());
  } else {
    copier_.read(start_ + offset, target);
  }
}

std::uint64_t Store::entry(std::uint64_t index) const {
  const std::uint64_t place = index % table_.size();
  return backed_[place / kEntriesInPage] ? table_[place].load() : 0;  // Acquires: publish.
}

bool Store::publish(std::uint64_t index, Generation generation, std::uint64_t offset) {
  const std::uint64_t place = index % table_.size();
  if (const std::uint64_t page = place / kEntriesInPage; !backed_[page]) {
    segment_.back(view_, header_.layout.table() + (page * kTablePage), kTablePage);
    backed_[page] = true;
  }
  std::uint64_t seen = table_[place].load();
  do {
    if (Stamped::of(seen).generation == generation || generation != this->generation())
      return false;
    // Releases: publish.
  } while (!table_[place].compare_exchange_weak(seen, Stamped{generation, offset}.word()));
  return true;
}

void Store::unpublish(std::uint64_t index, Generation generation, std::uint64_t offset) {
  std::uint64_t published = Stamped{generation, offset}.word();
  table_[index % table_.size()].compare_exchange_strong(published, 0);
}

void Store::each_entry(const std::function<void(Word&)>& visit) const {
  for (std::uint64_t page = 0; page < backed_.size(); ++page) {
    if (!backed_[page]) continue;
    for (Word& entry : table_.subspan(page * kEntriesInPage, kEntriesInPage)) visit(entry);
  }
}

bool Store::charge(Generation generation, std::uint64_t size) {
  if (budget_ && !budget_->take(size * header_.copies)) return false;
  for (std::uint64_t seen = header_.used.load();;) {
    const Stamped used = Stamped::of(seen);
    if (used.generation != generation || size > header_.max_bytes - used.bytes) break;
    const Stamped more{generation, used.bytes + size};
    if (header_.used.compare_exchange_weak(seen, more.word())) return true;
  }
  give_to_budget(size);
  return false;
}

// clear() has refunded all that an earlier generation was charged.
void Store::refund(Generation generation, std::uint64_t size) {
  for (std::uint64_t seen = header_.used.load(); Stamped::of(seen).generation == generation;) {
    const Stamped less{generation, Stamped::of(seen).bytes - size};
    if (header_.used.compare_exchange_weak(seen, less.word())) return give_to_budget(size);
  }
}

void Store::give_to_budget(std::uint64_t size) const {
  if (budget_) budget_->give(size * header_.copies);
}

// The cursor is read before the generation, so a writer from before a clear() cannot turn it back.
std::optional<std::uint64_t> Store::allocate(Generation generation, std::uint64_t size) {
  bool blocked = false;  // By a block that an earlier generation still holds.
  for (std::uint64_t seen = header_.cursor.load(); generation == this->generation();) {
    const Stamped cursor = Stamped::of(seen);
    const std::uint64_t end = cursor.generation == generation ? cursor.bytes : 0;
    const std::uint64_t offset = blocked ? round_up(end, Blocks::kSize) : end;
    if (start_ + offset + size > segment_.size()) break;
    if (!header_.cursor.compare_exchange_weak(seen, Stamped{generation, offset + size}.word())) {
      continue;
    }
    if (blocks_.pin(Blocks::Run::under(offset, size), generation)) return offset;
    blocked = true;
    seen = header_.cursor.load();
  }
  return std::nullopt;
}

}  // namespace ringloader::engine
