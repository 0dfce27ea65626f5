#include "ringloader/cache/disk_store.hpp"

#include <algorithm>
#include <array>
#include <chrono>
#include <limits>
#include <random>
#include <system_error>

#include "ringloader/cache/checksum.hpp"
#include "ringloader/cache/record_file.hpp"
#include "ringloader/cache/sources.hpp"
#include "ringloader/cache/values.hpp"

namespace ringloader::engine {
namespace {

constexpr std::array<char, 8> kAboutMark{'r', 'i', 'n', 'g', 'a', 'b', 't', '1'};

struct AboutHeader {
  std::array<char, 8> mark = kAboutMark;
  std::uint64_t series = 0;
  std::uint64_t size = 0;
  std::uint64_t checksum_of_entries = 0;
  std::uint64_t checksum = 0;

  static std::optional<AboutHeader> of(const std::optional<ipc::File>& file) {
    AboutHeader header;
    const bool is_sound = file && file->read(0, std::as_writable_bytes(std::span(&header, 1))) &&
                          header.mark == kAboutMark &&
                          header.checksum == checksum_of_fields(header) &&
                          header.size <= file->size() - sizeof header;
    return is_sound ? std::optional(header) : std::nullopt;
  }

  // The header is written last, so a death leaves the file as it was.
  void append(Directory::Usage& usage, const ipc::File& file, ByteSpan entry) {
    ByteWriter counted;
    counted.put_counted(entry);
    usage.resize(file, sizeof *this + size + counted.bytes().size());
    file.write(sizeof *this + size, counted.bytes());
    size += counted.bytes().size();
    checksum_of_entries = engine::checksum(entry, checksum_of_entries);
    checksum = checksum_of_fields(*this);
    file.write(0, std::as_bytes(std::span(this, 1)));
  }
};

struct About {
  std::uint64_t series;
  std::vector<Bytes> entries;

  static std::optional<About> read(const std::filesystem::path& path) try {
    const auto file = ipc::File::open_to_read(path);
    const auto header = AboutHeader::of(file);
    Bytes bytes(header ? header->size : 0);
    if (bytes.empty() || !file->read(sizeof *header, bytes)) return std::nullopt;
    About about{header->series, {}};
    std::uint64_t sum = 0;
    for (ByteReader reader(bytes); reader.left() > 0;) {
      sum = checksum(about.entries.emplace_back(reader.get_counted<std::byte>()), sum);
    }
    return sum == header->checksum_of_entries ? std::optional(std::move(about)) : std::nullopt;
  } catch (const CorruptBatch&) {
    return std::nullopt;
  }

  bool is_current() const {
    return std::all_of(entries.begin() + 1, entries.end(), sources_are_unchanged);
  }
};

std::uint64_t new_series() {
  std::random_device device;
  return (std::uint64_t{device()} << 32) | device() | 1;
}

}  // namespace

std::optional<std::string> DiskStore::title_of(const Directory& directory,
                                               const std::string& digest) {
  const auto about = About::read(directory.about(digest));
  if (!about) return std::nullopt;
  const Bytes& title = about->entries.front();
  return std::string(reinterpret_cast<const char*>(title.data()), title.size());
}

DiskStore::DiskStore(Options options)
    : options_(std::move(options)), directory_(options_.directory) {
  directory_.create();
}

void DiskStore::trim() const {
  if (!options_.max_bytes) return;
  Directory::Usage usage(directory_);
  constexpr std::int64_t kEver = std::numeric_limits<std::int64_t>::max();
  if (!usage.make_room(0, *options_.max_bytes, options_.digest, kEver)) {
    usage.remove_digest(options_.digest, *options_.max_bytes);
  }
}

std::uint64_t DiskStore::max_bytes() const {
  return options_.max_bytes ? *options_.max_bytes : Directory::Usage(directory_).default_limit();
}

std::optional<Payload> DiskStore::find(std::uint64_t index) {
  const auto file = ipc::File::open_to_read(directory_.record(options_.digest, index));
  auto record = file ? RecordFile::read(*file, index, *memory_) : std::nullopt;
  if (!record || record->series == 0) return std::nullopt;
  if (record->series != checked_series_) {
    const auto about = About::read(directory_.about(options_.digest));
    if (!about || about->series != record->series || !about->is_current()) return std::nullopt;
    checked_series_ = about->series;
  }
  note_use();
  return std::move(record->sample);
}

bool DiskStore::write(std::uint64_t index, const Draft& sample, ByteSpan sources,
                      std::span<const ByteSpan> kept_sources) {
  const RecordParts parts(sample, sources);
  const std::filesystem::path path = directory_.record(options_.digest, index);
  std::optional<ipc::File> file;
  std::uint64_t series = 0;
  {
    Directory::Usage usage(directory_);
    for (const ByteSpan kept : kept_sources) kept_.emplace_back(kept.begin(), kept.end());
    const std::uint64_t limit = options_.max_bytes ? *options_.max_bytes : usage.default_limit();
    if (!join_series(usage, limit) || !add_kept_sources(usage)) return false;
    note_use();
    usage.remove(path);
    const std::uint64_t size = RecordFile::size_for(parts.spans);
    if (!usage.make_room(size, limit, options_.digest, options_.since)) return false;
    file = usage.create(path, size);
    series = written_series_;
  }
  try {
    RecordFile::write(*file, series, index, parts.spans);
  } catch (const std::system_error&) {
    file.reset();
    Directory::Usage(directory_).remove(path);
    throw;
  }
  return true;
}

void DiskStore::check_kept_sources() {
  const auto about = About::read(directory_.about(options_.digest));
  if (!about || about->is_current()) return;
  checked_series_ = 0;
  clear();
}

void DiskStore::clear() {
  Directory::Usage(directory_).remove_digest(options_.digest);
}

void DiskStore::note_use() {
  using namespace std::chrono_literals;
  const std::chrono::nanoseconds now = std::chrono::steady_clock::now().time_since_epoch();
  if (now.count() < next_note_) return;
  next_note_ = (now + 100ms).count();
  ipc::touch(directory_.about(options_.digest));
}

// Another process may have cleared the digest since the last write, or begun a new series.
bool DiskStore::join_series(Directory::Usage& usage, std::uint64_t limit) {
  const std::filesystem::path path = directory_.about(options_.digest);
  const auto header = AboutHeader::of(ipc::File::open_to_read(path));
  if (header && header->series == written_series_) return true;
  kept_in_series_ = 0;
  if (const auto about = About::read(path); about && about->is_current()) {
    entries_ = {about->entries.begin() + 1, about->entries.end()};
    written_series_ = about->series;
    return true;
  }
  usage.remove_digest(options_.digest);
  if (!usage.make_room(1, limit, options_.digest, options_.since)) return false;
  AboutHeader fresh{.series = new_series()};
  fresh.append(usage, usage.create(path, 0), std::as_bytes(std::span(options_.title)));
  entries_.clear();
  written_series_ = fresh.series;
  next_note_ = 0;
  return true;
}

bool DiskStore::add_kept_sources(Directory::Usage& usage) {
  for (; kept_in_series_ < kept_.size(); ++kept_in_series_) {
    const Bytes& entry = kept_[kept_in_series_];
    if (entries_.contains(entry)) continue;
    const std::optional file = ipc::File::open_to_write(directory_.about(options_.digest));
    auto header = AboutHeader::of(file);
    if (!header || !sources_are_unchanged(entry)) return false;
    header->append(usage, *file, entry);
    entries_.insert(entry);
    next_note_ = 0;  // The write has given the file the time of a coarser clock.
  }
  return true;
}

}  // namespace ringloader::engine
