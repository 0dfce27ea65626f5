#include "ringloader/cache/record_file.hpp"

#include <algorithm>
#include <array>

#include "ringloader/batch/regions.hpp"
#include "ringloader/cache/checksum.hpp"
#include "ringloader/cache/sources.hpp"

namespace ringloader::engine {
namespace {

constexpr std::array<char, 8> kRecordMark{'r', 'i', 'n', 'g', 'r', 'e', 'c', '2'};
constexpr std::array<char, 8> kFirstRecordMark{'r', 'i', 'n', 'g', 'r', 'e', 'c', '1'};
// A piece is still in the processor's cache when its checksum is taken.
constexpr std::size_t kPiece = std::size_t{256} << 10;
// Parts below this size share a system call.
constexpr std::size_t kGathered = 8192;

struct RecordHeader {
  std::array<char, 8> mark;
  std::uint64_t series;
  std::uint64_t index;
  std::uint64_t parts;
  std::uint64_t checksum;
};

template <typename Span, typename Visit>
void each_piece(Span bytes, const Visit& visit) {
  for (std::size_t at = 0; at < bytes.size(); at += kPiece) {
    visit(bytes.subspan(at, std::min(kPiece, bytes.size() - at)));
  }
}

// Reads a file from its start, and takes the checksum on the way.
class CheckedReader {
 public:
  explicit CheckedReader(const ipc::File& file) : file_(file), size_(file.size()) {}

  std::uint64_t left() const { return size_ - offset_; }

  void read(std::span<std::byte> target) {
    if (target.size() > left()) throw CorruptBatch("it ends too soon");
    each_piece(target, [&](std::span<std::byte> piece) {
      if (piece.size() >= kGathered) {
        read_here(piece);
      } else {
        if (offset_ + piece.size() > buffer_start_ + buffer_.size()) {
          buffer_.resize(std::min<std::uint64_t>(kGathered, left()));
          buffer_start_ = offset_;
          read_here(buffer_);
        }
        std::copy_n(buffer_.data() + (offset_ - buffer_start_), piece.size(), piece.data());
      }
      offset_ += piece.size();
      sum = add_to_sum(piece, sum);
    });
  }

  std::uint64_t sum = 0;
  std::uint64_t (*add_to_sum)(ByteSpan, std::uint64_t) = bulk_checksum;

 private:
  void read_here(std::span<std::byte> target) const {
    if (!file_.read(offset_, target)) throw CorruptBatch("it cannot be read");
  }

  const ipc::File& file_;
  std::uint64_t size_;
  std::uint64_t offset_ = 0;
  std::uint64_t buffer_start_ = 0;
  Bytes buffer_;
};

std::optional<RecordFile> read_record_or_throw(const ipc::File& file, std::uint64_t index,
                                               SpareMemory& memory) {
  CheckedReader reader(file);
  RecordHeader header{};
  reader.read(std::as_writable_bytes(std::span(&header, 1)));
  if (header.mark == kFirstRecordMark) {
    reader.add_to_sum = checksum;
  } else if (header.mark != kRecordMark) {
    return std::nullopt;
  }
  if (header.index != index || header.parts < 2 ||
      header.parts > reader.left() / sizeof(std::uint64_t)) {
    return std::nullopt;
  }
  reader.sum = 0;
  std::vector<std::uint64_t> sizes(header.parts);
  reader.read(std::as_writable_bytes(std::span(sizes)));
  std::uint64_t left = reader.left();
  for (const std::uint64_t size : sizes) {
    if (size > left) return std::nullopt;
    left -= size;
  }
  Bytes sources(sizes[0]);
  reader.read(sources);
  if (left != 0 || !sources_are_unchanged(sources)) return std::nullopt;

  Payload stored{Bytes(sizes[1]), {}};
  reader.read(stored.body);
  for (const std::uint64_t size : std::span(sizes).subspan(2)) {
    reader.read({stored.storages.emplace_back(memory.allocate(size)).data, size});
  }
  if (reader.sum != header.checksum) return std::nullopt;
  return RecordFile{header.series, rebuild_regions(std::move(stored))};
}

}  // namespace

std::uint64_t RecordFile::size_for(std::span<const ByteSpan> parts) {
  std::uint64_t size = sizeof(RecordHeader);
  for (const ByteSpan part : parts) size += sizeof(std::uint64_t) + part.size();
  return size;
}

void RecordFile::write(const ipc::File& file, std::uint64_t series, std::uint64_t index,
                       std::span<const ByteSpan> parts) {
  RecordHeader header{kRecordMark, series, index, parts.size(), 0};
  const auto add_to_checksum = [&](ByteSpan piece) {
    header.checksum = bulk_checksum(piece, header.checksum);
  };
  ByteWriter gathered;
  for (const ByteSpan part : parts) gathered.put<std::uint64_t>(part.size());
  each_piece(ByteSpan(gathered.bytes()), add_to_checksum);

  std::uint64_t offset = sizeof header;
  const auto put = [&](ByteSpan bytes) {
    file.write(offset, bytes);
    offset += bytes.size();
  };
  for (const ByteSpan part : parts) {
    each_piece(part, [&](ByteSpan piece) {
      add_to_checksum(piece);
      if (piece.size() < kGathered) return gathered.put_all(piece);
      put(std::exchange(gathered.bytes(), {}));
      put(piece);
    });
  }
  put(gathered.bytes());
  file.write(0, std::as_bytes(std::span(&header, 1)));
}

std::optional<RecordFile> RecordFile::read(const ipc::File& file, std::uint64_t index,
                                           SpareMemory& memory) {
  try {
    return read_record_or_throw(file, index, memory);
  } catch (const CorruptBatch&) {
    return std::nullopt;
  }
}

}  // namespace ringloader::engine
