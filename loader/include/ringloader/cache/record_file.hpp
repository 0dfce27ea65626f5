// A record on disk. This is a stored format, of little-endian 8-byte numbers:
//
//   "ringrec2" | series | index | number of parts | checksum | the size of each part | the parts
//
// The parts are the sample's sources (sources.hpp), its body, and its storages (batch/format.hpp).
// The checksum is bulk_checksum(), chained over the sizes, and then over each part in pieces of
// 256 KiB. In a "ringrec1" it is checksum(). The header is written last, so a record is whole or is
// not found, wherever its writer dies.
#pragma once

#include <optional>

#include "ringloader/batch/payload.hpp"
#include "ringloader/cache/spare_memory.hpp"
#include "ringloader/ipc/file.hpp"

namespace ringloader::engine {

struct RecordFile {
  std::uint64_t series;  ///< See disk_store.hpp.
  Payload sample;

  static std::uint64_t size_for(std::span<const ByteSpan> parts);
  /// `file` has the size that size_for() gives.
  static void write(const ipc::File& file, std::uint64_t series, std::uint64_t index,
                    std::span<const ByteSpan> parts);
  /// Nothing if the file is cut or damaged, or one of its sources has changed. The sample is copied
  /// and not mapped, so that nothing that happens to the file later can reach it.
  static std::optional<RecordFile> read(const ipc::File& file, std::uint64_t index,
                                        SpareMemory& memory);
};

}  // namespace ringloader::engine
