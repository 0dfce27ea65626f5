// A record is a Header, the size of each part, and then the parts.
#include "ringloader/cache/record.hpp"

#include <algorithm>
#include <mutex>
#include <stdexcept>
#include <system_error>

#include "ringloader/ipc/per_process.hpp"
#include "ringloader/memory/range_set.hpp"

namespace ringloader::engine {
namespace {

constexpr std::uint64_t kHeadSize = 4096;
// Linux gives a process 65,530 mappings, and the rest of the program needs some too.
constexpr std::size_t kMostMappings = 8192;
constinit std::atomic<std::size_t> live_mappings{0};

// A forked child inherits a mapping and not its pins, so the parent keeps them for it.
struct KeptPins {
  struct Entry {
    std::weak_ptr<Store> store;
    Blocks::Run run;
    ipc::ForkRange forks;
  };
  std::mutex mutex;
  std::vector<Entry> entries;
};

}  // namespace

struct Record::Header {
  std::uint64_t index;
  std::uint64_t size;
  std::uint64_t parts;
};

// A private mapping shows the segment on every page that it has not written, so it holds the pins.
class Record::MappedPart {
 public:
  MappedPart(std::shared_ptr<Record> record, ipc::Mapping view)
      : record_(std::move(record)), view_(std::move(view)) {
    ++live_mappings;
  }
  MappedPart(const MappedPart&) = delete;
  ~MappedPart() { --live_mappings; }

 private:
  std::shared_ptr<Record> record_;
  ipc::Mapping view_;
};

Record::~Record() {
  if (origin_.inherited()) return;
  const auto forks =
      first_fork_ ? ipc::ForkRange{*first_fork_, ipc::end_exposure()} : ipc::ForkRange{};
  if (!forks.empty()) {
    auto& kept = ipc::per_process<KeptPins>();
    const std::scoped_lock lock(kept.mutex);
    kept.entries.push_back({store_, pinned_, forks});
    return;
  }
  if (unpublished_) {
    store_->segment_.give_back(store_->start_ + offset_, size_);
    store_->refund(generation_, size_);
  }
  store_->blocks_.unpin(pinned_);
}

void Record::unpin_after_forks() {
  auto& kept = ipc::per_process<KeptPins>();
  const std::scoped_lock lock(kept.mutex);
  const std::vector<std::uint64_t> living = ipc::living_forks();
  std::erase_if(kept.entries, [&](const KeptPins::Entry& entry) {
    if (entry.forks.any_of(living)) return false;
    if (const auto store = entry.store.lock()) store->blocks_.unpin(entry.run);
    return true;
  });
}

std::uint64_t Record::lay_out(std::vector<std::uint64_t> sizes) {
  sizes_ = std::move(sizes);
  starts_.reserve(sizes_.size());
  std::uint64_t end = sizeof(Header) + (sizes_.size() * sizeof(std::uint64_t));
  for (const std::uint64_t size : sizes_) {
    starts_.push_back(size >= kLeastMapped ? round_up(end, kAlignment) : end);
    end = starts_.back() + size;
  }
  return size_ = round_up(end, kAlignment);
}

void Record::write(std::span<const ByteSpan> parts) {
  if (!unpublished_ || !std::ranges::equal(parts, sizes_, {}, &ByteSpan::size)) {
    throw std::logic_error("a record can only be written with the parts that were reserved");
  }
  // Small parts are gathered, to save system calls. So is padding, which open() may read.
  ByteWriter gathered;
  std::uint64_t written = 0;
  const auto put = [&](ByteSpan bytes) {
    store_->copier_.write(store_->start_ + offset_ + written, bytes);
    written += bytes.size();
  };
  gathered.put(Header{index_, size_, sizes_.size()});
  gathered.put_all<std::uint64_t>(sizes_);
  for (std::size_t part = 0; part < parts.size(); ++part) {
    gathered.bytes().resize(starts_[part] - written);
    if (parts[part].size() < kHeadSize) {
      gathered.put_all(parts[part]);
    } else {
      put(std::exchange(gathered.bytes(), {}));
      put(parts[part]);
    }
  }
  gathered.bytes().resize(size_ - written);
  put(gathered.bytes());
}

void Record::publish() {
  if (store_->publish(index_, generation_, offset_)) unpublished_ = false;
}

// If the generation still holds once a block is pinned, that block has not been freed since.
bool Record::pin(std::uint64_t size) {
  const Blocks::Run more{pinned_.last, Blocks::Run::under(offset_, size).last};
  if (!store_->blocks_.pin(more, generation_)) return false;
  pinned_.last = more.last;
  return store_->generation() == generation_;
}

bool Record::open(std::uint64_t offset) {
  offset_ = offset;
  pinned_.first = pinned_.last = offset / Blocks::kSize;
  Header header{};
  if (!pin(sizeof header)) return false;
  store_->read_head(offset, std::as_writable_bytes(std::span(&header, 1)));
  if (header.index != index_ || !pin(header.size)) return false;

  std::vector<std::uint64_t> sizes(header.parts);
  const std::span table = std::as_writable_bytes(std::span(sizes));
  head_.resize(std::min<std::uint64_t>(header.size, kHeadSize + table.size()));
  store_->read_head(offset, head_);
  std::copy_n(head_.data() + sizeof header, table.size(), table.data());
  lay_out(std::move(sizes));
  return true;
}

void Record::read(std::size_t part, std::span<std::byte> target, std::uint64_t offset) const {
  if (offset + target.size() > size(part)) throw std::logic_error("a record's part is too short");
  const std::uint64_t start = starts_[part] + offset;
  if (start + target.size() <= head_.size()) {
    std::copy_n(head_.data() + start, target.size(), target.data());
  } else {
    store_->copier_.read(store_->start_ + offset_ + start, target);
  }
}

Storage Record::lend(std::size_t part) {
  std::byte* const blocks = store_->readable_blocks();
  if (blocks == nullptr) return take(part);
  if (!first_fork_) first_fork_ = ipc::begin_exposure();
  return {blocks + offset_ + starts_.at(part), size(part), shared_from_this()};
}

Storage Record::take(std::size_t part) {
  if (size(part) >= kLeastMapped && live_mappings < kMostMappings) {
    if (!first_fork_) first_fork_ = ipc::begin_exposure();
    try {
      ipc::Mapping view(store_->segment_, ipc::Access::kCopyOnWrite,
                        store_->start_ + offset_ + starts_[part], size(part));
      std::byte* data = view.data();
      return {data, size(part), std::make_shared<MappedPart>(shared_from_this(), std::move(view))};
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): a copy serves as well.
    }
  }
  Storage copy = Storage::on_heap(size(part));
  read(part, {copy.data, copy.size});
  return copy;
}

}  // namespace ringloader::engine
